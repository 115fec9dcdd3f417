/* The loops of kernels.py in C, with every advantage that the Python has: constant sizes and no aliasing.
   N is given on the command line, and KERNEL_<name> selects one function. */

#include <math.h>
#include <stdint.h>

#define MIN(a, b) ((b) < (a) ? (b) : (a))
#define MAX(a, b) ((b) > (a) ? (b) : (a))

#ifdef KERNEL_jacobi_1d
void kernel(double u[restrict N], double v[restrict N], int steps) {
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < N - 1; i++) v[i] = 0.25 * (u[i - 1] + u[i + 1]) + 0.5 * u[i];
    for (int i = 1; i < N - 1; i++) u[i] = 0.25 * (v[i - 1] + v[i + 1]) + 0.5 * v[i];
  }
}
#endif

#ifdef KERNEL_jacobi_2d
void kernel(double u[restrict N][N], double v[restrict N][N], int steps) {
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < N - 1; i++)
      for (int j = 1; j < N - 1; j++) v[i][j] = 0.2 * (u[i - 1][j] + u[i][j - 1] + u[i][j] + u[i][j + 1] + u[i + 1][j]);
    for (int i = 1; i < N - 1; i++)
      for (int j = 1; j < N - 1; j++) u[i][j] = 0.2 * (v[i - 1][j] + v[i][j - 1] + v[i][j] + v[i][j + 1] + v[i + 1][j]);
  }
}
#endif

#ifdef KERNEL_gauss_seidel
void kernel(double u[restrict N][N], double f[restrict N][N], int steps) {
  for (int t = 0; t < steps; t++)
    for (int i = 1; i < N - 1; i++)
      for (int j = 1; j < N - 1; j++) u[i][j] = 0.25 * (u[i - 1][j] + u[i][j - 1] + u[i][j + 1] + u[i + 1][j] - f[i][j]);
}
#endif

#ifdef KERNEL_heat_3d
void kernel(double u[restrict N][N][N], double v[restrict N][N][N], int steps) {
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < N - 1; i++)
      for (int j = 1; j < N - 1; j++)
        for (int k = 1; k < N - 1; k++)
          v[i][j][k] = 0.4 * u[i][j][k] + 0.1 * (u[i - 1][j][k] + u[i + 1][j][k] + u[i][j - 1][k] + u[i][j + 1][k] +
                                                 u[i][j][k - 1] + u[i][j][k + 1]);
    for (int i = 1; i < N - 1; i++)
      for (int j = 1; j < N - 1; j++)
        for (int k = 1; k < N - 1; k++)
          u[i][j][k] = 0.4 * v[i][j][k] + 0.1 * (v[i - 1][j][k] + v[i + 1][j][k] + v[i][j - 1][k] + v[i][j + 1][k] +
                                                 v[i][j][k - 1] + v[i][j][k + 1]);
  }
}
#endif

#ifdef KERNEL_fdtd_2d
void kernel(double ex[restrict N][N], double ey[restrict N][N], double hz[restrict N][N], double *restrict source,
            int steps) {
  for (int t = 0; t < steps; t++) {
    for (int j = 0; j < N; j++) ey[0][j] = source[t];
    for (int i = 1; i < N; i++)
      for (int j = 0; j < N; j++) ey[i][j] -= 0.5 * (hz[i][j] - hz[i - 1][j]);
    for (int i = 0; i < N; i++)
      for (int j = 1; j < N; j++) ex[i][j] -= 0.5 * (hz[i][j] - hz[i][j - 1]);
    for (int i = 0; i < N - 1; i++)
      for (int j = 0; j < N - 1; j++) hz[i][j] -= 0.5 * (ex[i][j + 1] - ex[i][j] + ey[i + 1][j] - ey[i][j]);
  }
}
#endif

#ifdef KERNEL_gemm
void kernel(double C[restrict N][N], double A[restrict N][N], double B[restrict N][N], double alpha, double beta) {
  for (int i = 0; i < N; i++) {
    for (int j = 0; j < N; j++) C[i][j] *= beta;
    for (int k = 0; k < N; k++)
      for (int j = 0; j < N; j++) C[i][j] += alpha * A[i][k] * B[k][j];
  }
}
#endif

#ifdef KERNEL_two_products
void kernel(double D[restrict N][N], double T[restrict N][N], double A[restrict N][N], double B[restrict N][N],
            double C[restrict N][N]) {
  for (int i = 0; i < N; i++)
    for (int j = 0; j < N; j++) {
      double total = 0.0;
      for (int k = 0; k < N; k++) total += A[i][k] * B[k][j];
      T[i][j] = total;
    }
  for (int i = 0; i < N; i++)
    for (int j = 0; j < N; j++) {
      double total = 0.0;
      for (int k = 0; k < N; k++) total += T[i][k] * C[k][j];
      D[i][j] = total;
    }
}
#endif

#ifdef KERNEL_syrk
void kernel(double C[restrict N][N], double A[restrict N][N], double alpha, double beta) {
  for (int i = 0; i < N; i++)
    for (int j = 0; j <= i; j++) {
      C[i][j] *= beta;
      for (int k = 0; k < N; k++) C[i][j] += alpha * A[i][k] * A[j][k];
    }
}
#endif

#ifdef KERNEL_lu
void kernel(double A[restrict N][N]) {
  for (int k = 0; k < N; k++)
    for (int i = k + 1; i < N; i++) {
      A[i][k] /= A[k][k];
      for (int j = k + 1; j < N; j++) A[i][j] -= A[i][k] * A[k][j];
    }
}
#endif

#ifdef KERNEL_cholesky
void kernel(double A[restrict N][N]) {
  for (int i = 0; i < N; i++) {
    for (int j = 0; j < i; j++) {
      for (int k = 0; k < j; k++) A[i][j] -= A[i][k] * A[j][k];
      A[i][j] /= A[j][j];
    }
    for (int k = 0; k < i; k++) A[i][i] -= A[i][k] * A[i][k];
    A[i][i] = sqrt(A[i][i]);
  }
}
#endif

#ifdef KERNEL_triangular_solve
void kernel(double x[restrict N], double L[restrict N][N], double b[restrict N]) {
  for (int i = 0; i < N; i++) {
    double rest = b[i];
    for (int j = 0; j < i; j++) rest -= L[i][j] * x[j];
    x[i] = rest / L[i][i];
  }
}
#endif

#ifdef KERNEL_floyd_warshall
void kernel(int32_t distance[restrict N][N]) {
  for (int k = 0; k < N; k++)
    for (int i = 0; i < N; i++)
      for (int j = 0; j < N; j++) distance[i][j] = MIN(distance[i][j], distance[i][k] + distance[k][j]);
}
#endif

#ifdef KERNEL_alignment
void kernel(int32_t score[restrict N][N], uint8_t a[restrict N - 1], uint8_t b[restrict N - 1]) {
  for (int i = 1; i < N; i++)
    for (int j = 1; j < N; j++) {
      int32_t diagonal = score[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 2 : -1);
      score[i][j] = MAX(MAX(MAX(0, diagonal), score[i - 1][j] - 1), score[i][j - 1] - 1);
    }
}
#endif

#ifdef KERNEL_unsharp_mask
void kernel(float out[restrict N][N], float image[restrict N][N], float across[restrict N][N],
            float blurred[restrict N][N]) {
  for (int y = 0; y < N; y++)
    for (int x = 0; x < N; x++)
      across[y][x] = 0.25f * (image[y][MAX(x - 1, 0)] + image[y][MIN(x + 1, N - 1)]) + 0.5f * image[y][x];
  for (int y = 0; y < N; y++)
    for (int x = 0; x < N; x++)
      blurred[y][x] = 0.25f * (across[MAX(y - 1, 0)][x] + across[MIN(y + 1, N - 1)][x]) + 0.5f * across[y][x];
  for (int y = 0; y < N; y++)
    for (int x = 0; x < N; x++) {
      float detail = image[y][x] - blurred[y][x];
      out[y][x] = fabsf(detail) > 0.02f ? image[y][x] + 1.5f * detail : image[y][x];
    }
}
#endif
