"""Loops that end on data, pointers to rows, and the nests for which threads and sums get special code."""

import subprocess

import pytest

import tilewright as tw

SHOW = r"""
#include <stdio.h>
#include <stdlib.h>
static int taken;
static double pool[8][150 * 150];
static void show(const char *name) {
  unsigned long long hash = 0;
  for (size_t at = 0; at < sizeof pool; at++) hash = hash * 1000003 + ((const unsigned char *)pool)[at];
  printf("%s %llx\n", name, hash);
  fprintf(stderr, "%s=%d ", name, taken);
  taken = 0;
  for (int at = 0; at < 8 * 150 * 150; at++) pool[at % 8][at / 8] = at % 61 / 64.0;
}
"""

DATA = r"""
static int relax(int n, double u[n][n], double v[n][n], double limit) {
  int steps = 0;
  double error;
#pragma scop
  do {
    error = 0;
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++) v[i][j] = (u[i - 1][j] + u[i + 1][j] + u[i][j - 1]) / 4;
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++) error += u[i][j] - v[i][j], u[i][j] = v[i][j];
    steps++;
    if (steps > 50) break;
  } while (error > limit);
#pragma endscop
  return steps;
}

static void sparse(int n, const int *starts, const int *at, const double *x, double *restrict y) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int k = starts[i]; k < starts[i + 1]; k++) {
      if (at[k] < 0) continue;
      y[i] += x[at[k]];
    }
#pragma endscop
}

static int search(int n, double *a, double wanted) {
  int i = 0;
#pragma scop
  while (i < n) {
    if (a[i] > wanted) break;
    while (a[i] > 0.1) { double half[1] = {a[i] / 2}; a[i] = half[0]; }
    i += 2;
  }
#pragma endscop
  return i;
}

static void product(int n, double **c, double *const *a, double *b[]) {
  int i = 0;
#pragma scop
  while (i < n) {
    double *row = c[i];
    for (int j = 0; j < n; j++)
      for (int k = 0; k < n; k++) row[j] += a[i][k] * b[k][j];
    i++;
  }
#pragma endscop
}

static void filter(int n, double **a) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 1; j < n; j++) a[i][j] /= a[i][j - 1] + 1;
#pragma endscop
}

int main(void) {
  double *rows[3][45];
  for (int i = 0; i < 3 * 45; i++) rows[i % 3][i / 3] = pool[0] + i * 37 % 135 * 47;
  show("start");
  printf("%d", relax(40, (void *)pool[0], (void *)pool[1], 5)), show("relax");
  sparse(3, (int[]){0, 2, 2, 5}, (int[]){7, -1, 3, 0, 9}, pool[0], pool[1]), show("sparse");
  printf("%d %d", search(99, pool[0], 0.8), search(9, pool[1], 2)), show("search");
  product(45, rows[0], rows[1], rows[2]), product(45, rows[0], rows[1], rows[1]), show("product");
  product(45, rows[0], rows[0], rows[1]), product(0, NULL, NULL, NULL), show("aliased");
  filter(45, rows[0]), show("filter");
  rows[0][44] = rows[0][3] + 44, filter(45, rows[0]), show("joined");
}
"""

SHAPES = r"""
static void levinson(int n, const double *r, double *y, double *z) {
#pragma scop
  for (int k = 1; k < n; k++) {
    double sum = 0;
    for (int i = 0; i < k; i++) sum += r[k - i - 1] * y[i];
    for (int i = 0; i < k; i++) z[i] = y[i] / 2 + sum / n * y[k - i - 1];
    for (int i = 0; i < k; i++) y[i] = z[i];
  }
#pragma endscop
}

static void both_ways(int n, int m, double a[n][m], double *x, double *y, const double *p) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) x[i] += a[i][j] * p[j], y[j] += a[i][j] * p[i];
#pragma endscop
}

static void intervals(int n, int best[n][n]) {
#pragma scop
  for (int i = n - 1; i >= 0; i--)
    for (int j = i + 1; j < n; j++)
      for (int k = i; k < j; k++)
        best[i][j] = best[i][j] > best[i][k] + best[k + 1][j] ? best[i][j] : best[i][k] + best[k + 1][j];
#pragma endscop
}

static void diagonal(int n, double *a) {
#pragma scop
  for (int i = 0; i < 3; i++) {
    a[(i + 2) * n + i + 1] += 1;
    for (int j = 0; j < i; j++) a[i * n + j] += a[(j + 1) * n + i];
  }
#pragma endscop
}

int main(void) {
  static int best[199 * 199];
  for (int i = 0; i < 199 * 199; i++) best[i] = i % 23 - 19;
  show("start");
  for (int n = 0; n < 99; n += 1 + n) levinson(n, pool[0], pool[1], pool[2]);
  show("levinson");
  both_ways(131, 1030, (void *)pool, pool[6], pool[7], pool[6] + 200), show("both_ways");
  intervals(199, (void *)best);
  for (int i = 0; i < 199 * 199; i++) pool[i % 8][i / 8] = best[i];
  show("intervals");
  diagonal(50, pool[0]), show("diagonal");
}
"""


def optimized_and_compared(source, folder):
    """The schedule of each function, and how often the new loops ran in each case."""
    (path := folder / "original.c").write_text(SHOW + source)
    result = tw.optimize_c(path, "x86-64-v3", threads=2, typical={"n": 1000})
    assert [region.reason for region in result.regions if region.reason] == []
    (folder / "new.c").write_bytes(result.text.replace(b"  return 1;\n}", b"  return ++taken;\n}"))
    runs = []
    for name, flags in (("original", []), ("new", ["-O1", "-fopenmp", "-Wall", "-Wextra", "-Werror", "-Wno-psabi"])):
        subprocess.run(["gcc", "-ffp-contract=off", *flags, f"{name}.c", "-o", name], cwd=folder, check=True)
        runs.append(subprocess.run([folder / name], capture_output=True, text=True, check=True))
    assert runs[1].stdout == runs[0].stdout
    return {region.function: region.schedule for region in result.regions}, runs[1].stderr.strip()


@pytest.mark.tools
def test_loops_that_end_on_data_and_pointers_to_rows(tmp_path):
    schedules, taken = optimized_and_compared(DATA, tmp_path)
    assert taken == "start=0 relax=1 sparse=1 search=2 product=2 aliased=0 filter=1 joined=0"
    assert "inside(" in schedules["relax"] and "threads=" in schedules["relax"]
    assert "product(" in schedules["product"] and "lanes=4, unroll" in schedules["filter"]


@pytest.mark.tools
def test_overlapped_sums_shared_blocks_and_a_diagonal(tmp_path):
    schedules, taken = optimized_and_compared(SHAPES, tmp_path)
    assert taken == "start=0 levinson=7 both_ways=1 intervals=1 diagonal=1"
    assert "k = k - 1" in schedules["levinson"]
    assert "front = i_outer_tile" in schedules["both_ways"] and "front = i_outer_tile" in schedules["intervals"]
