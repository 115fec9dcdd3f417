// Ensembles of decision trees, walked from tables. Comparisons are between integers that are ordered like the floats.
#pragma once

#include <stdint.h>

namespace tw {

enum class Vote { add, min, max };

// The bits of x as a signed magnitude, so that keys are ordered like numbers and both zeros have the key 0.
// NaN is above every number if `missing_is_high`, and otherwise below.
template <class Key, class T>
inline Key ordered_key(T x, bool missing_is_high) {
  static_assert(sizeof(Key) == sizeof(T), "a key has the bits of its number");
  constexpr Key largest = static_cast<Key>(INT64_MAX >> (64 - 8 * sizeof(Key)));
  constexpr Key infinity = static_cast<Key>(sizeof(Key) == 4 ? 0x7F800000 : 0x7FF0000000000000);
  Key bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  const Key magnitude = bits & largest;
  if (magnitude > infinity) return missing_is_high ? largest : -largest;
  return bits < 0 ? -magnitude : magnitude;
}

// Finds the leaf of each tree. A link is the number of a split, or ~number of a leaf.
// The trees take one step in turn, so that their loads overlap and no branch depends on a comparison.
template <class Key>
inline void find_leaves(const Key* keys, const Key* splits, const int32_t* roots, int trees, int32_t* links) {
  for (int tree = 0; tree < trees; ++tree) links[tree] = roots[tree];
  for (int32_t all_links = 0; all_links >= 0;) {
    all_links = -1;
    for (int tree = 0; tree < trees; ++tree) {
      // A tree that has reached its leaf takes split 0, and drops the result.
      const int32_t link = links[tree], walking = ~link >> 31;
      const Key* split = splits + 4 * (link & walking);
      const int32_t next = static_cast<int32_t>(split[2 + (keys[split[0]] > split[1])]);
      links[tree] = (next & walking) | (link & ~walking);
      all_links &= links[tree];
    }
  }
}

// x: [rows][features]. scores: [rows][outputs], which combines the votes of the leaves in the order of the trees.
// columns: [tested][2], a feature and whether its NaN is high. keys: [block][tested], scratch for a block of rows.
// splits: [][4], a column, a key, the link for keys up to that key, and the link for higher keys. roots: [trees] links.
// targets, weights: [leaves][Votes], the output that each vote of a leaf goes to, and its weight.
template <Vote Combine, int Votes, class T, class Key>
inline void walk_forest(const T* x, const int32_t* columns, const Key* splits, const int32_t* roots,
                        const int32_t* targets, const T* weights, T* scores, Key* keys, int rows, int features,
                        int tested, int trees, int outputs, int block) {
  constexpr int group = 16;
  constexpr T infinity = static_cast<T>(__builtin_huge_valf());
  constexpr T no_vote = Combine == Vote::add ? T(0) : Combine == Vote::min ? infinity : -infinity;
  for (int i = 0; i < rows * outputs; ++i) scores[i] = no_vote;
  for (int first_row = 0; first_row < rows; first_row += block) {
    const int height = rows - first_row < block ? rows - first_row : block;
    for (int row = 0; row < height; ++row) {
      for (int c = 0; c < tested; ++c) {
        keys[row * tested + c] = ordered_key<Key>(x[(first_row + row) * features + columns[2 * c]], columns[2 * c + 1]);
      }
    }
    // A group of trees stays in the cache while the rows of a block pass through it.
    for (int first_tree = 0; first_tree < trees; first_tree += group) {
      const int count = trees - first_tree < group ? trees - first_tree : group;
      for (int row = 0; row < height; ++row) {
        int32_t links[group];
        find_leaves(keys + row * tested, splits, roots + first_tree, count, links);
        for (int tree = 0; tree < count; ++tree) {
          for (int v = 0; v < Votes; ++v) {
            const int vote = ~links[tree] * Votes + v;
            const T weight = weights[vote];
            T& score = scores[(first_row + row) * outputs + targets[vote]];
            if (Combine == Vote::add) {
              score += weight;
            } else if (Combine == Vote::min ? weight < score : weight > score) {
              score = weight;
            }
          }
        }
      }
    }
  }
}

}  // namespace tw
