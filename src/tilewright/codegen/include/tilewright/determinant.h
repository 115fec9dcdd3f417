// Determinants, by Gaussian elimination with partial pivoting.
#pragma once

namespace tw {

// matrices: [count][n][n]. output: [count]. work: [n][n].
template <class T>
inline void determinant(const T* matrices, T* output, double* work, int count, int n) {
  const auto magnitude = [](double x) { return x < 0 ? -x : x; };
  for (int m = 0; m < count; ++m) {
    for (int i = 0; i < n * n; ++i) work[i] = static_cast<double>(matrices[m * n * n + i]);
    double product = 1;
    for (int k = 0; k < n && product != 0; ++k) {
      int pivot = k;
      for (int i = k + 1; i < n; ++i) {
        if (magnitude(work[i * n + k]) > magnitude(work[pivot * n + k])) pivot = i;
      }
      if (pivot != k) {
        for (int j = k; j < n; ++j) {
          const double held = work[k * n + j];
          work[k * n + j] = work[pivot * n + j];
          work[pivot * n + j] = held;
        }
        product = -product;
      }
      product *= work[k * n + k];
      for (int i = k + 1; i < n && product != 0; ++i) {
        const double factor = work[i * n + k] / work[k * n + k];
        for (int j = k + 1; j < n; ++j) work[i * n + j] -= factor * work[k * n + j];
      }
    }
    output[m] = static_cast<T>(product);
  }
}

}  // namespace tw
