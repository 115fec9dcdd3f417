"""A rewritten C file does what the original does, in every build, and says what it left alone."""

import platform
import subprocess

import pytest

import tilewright as tw

PROGRAM = r"""
#include <stdio.h>
#include <stddef.h>
#include <math.h>
#ifndef N
#define N 70
#endif
#ifndef REAL
#define REAL double
#endif
#ifndef SHIFT
#define SHIFT 1
#endif
#define AT(i, j) ((i) * (n + 2) + (j))
#define sum 3
#define lane 4
enum { RADIUS = 1 };
static REAL A[N][N], B[N][N], C[N][N];
static float flat[3 * N * N];
static int taken, limit = 50, counts[64];
static long g;

static int clamp(int v, int high) { if (v < 0) return 0; return v > high ? high : v; }

static void product(void) {
#pragma scop
  for (int i = 0; i < N; i++)
    for (int j = 0; j < N; j++)
      for (int k = SHIFT; k < N; k++) C[i][j] += A[i][k] * B[k][j];
#pragma endscop
}

static void halo(size_t n, float *out, const float *in) {
  size_t i, j;
#pragma scop
  for (i = 1; i <= n; ++i) {
    const float *row = in + i * (n + 2);
    for (j = 1; j != n + 1; ++j) {
      float taps[3] = {0.25f, 0.5f}, total = 0;
      if (i == j) continue;
      for (int d = -RADIUS; d <= RADIUS; d++) total += taps[d + 1] * row[clamp((int)j + d, (int)n)];
      out[AT(i, j)] = total + in[AT(i - 1, j)] + sqrtf(fabsf(*(row + j)));
    }
  }
#pragma endscop
}

static int integers(int n, int *a, const float *never) {
  int i, last = -7;
#pragma scop
  for (i = 0; i < n; i += 3) {
    int end = i + 3;
    if (end > n) end = n;
    for (g = i; g < end; g++) {
      a[g] += (g - 9) / 4 + (int)(g - 9) % 4 + (unsigned char)(g * 37) + limit;
      if (a[g] > 9999) a[g] = (int)never[g];
      last = a[g] ? last + 100 / a[g] : last;
    }
  }
#pragma endscop
  return last + 1000 * i;
}

static void histogram(int n, int *restrict bins, const float *values) {
#pragma scop
  for (int i = 0; i < n; i++) bins[(int)values[i] & 63]++;
#pragma endscop
}

static void show(const char *name, const void *data, size_t bytes) {
  unsigned long long hash = 0;
  for (size_t at = 0; at < bytes; at++) hash = hash * 1000003 + ((const unsigned char *)data)[at];
  printf("%s %llx\n", name, hash);
  fprintf(stderr, "%s=%d ", name, taken);
  taken = 0;
}

int main(void) {
  for (int i = 0; i < N * N; i++) A[i / N][i % N] = B[i % N][i / N] = flat[i] = (float)(i % 97) / 7;
  product(), show("product", C, sizeof C);
  halo(N - 2, flat + N * N, flat), show("apart", flat, sizeof flat);
  halo(N - 2, flat + 3, flat), show("overlapping", flat, sizeof flat);
  printf("%d", integers(61, counts, NULL)), printf(" %ld\n", g), show("integers", counts, sizeof counts);
  printf("%d", integers(-1, counts, NULL)), show("negative", counts, sizeof counts);
  printf("%d", integers(1, &limit, NULL)), show("global", &limit, sizeof limit);
  histogram(N * N, counts, flat + N * N), show("histogram", counts, sizeof counts);
  return 0;
}
"""


def output_of(text, folder, *command):
    (folder / "program.c").write_bytes(text)
    subprocess.run([*command, "program.c", "-lm", "-o", "program"], cwd=folder, check=True)
    done = subprocess.run([folder / "program"], capture_output=True, text=True, check=True)
    return done.stdout, done.stderr.strip()


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "program.c"
    path.write_text(PROGRAM)
    result = tw.optimize_c(path, threads=2)
    assert [region.reason for region in result.regions] == [None] * 4
    return result.text.replace(b"  return 1;\n}", b"  ++taken;\n  return 1;\n}")


@pytest.mark.parametrize(
    ("command", "macros", "product"),
    [
        ("gcc -O2 -fopenmp", "", 1),
        pytest.param("clang -O2", "-DN=37", 1, marks=pytest.mark.tools),
        pytest.param(
            "gcc -O1 -fsanitize=address,undefined -fno-sanitize-recover", "-DN=131", 1, marks=pytest.mark.tools
        ),
        ("gcc", "-DREAL=float", 0),
        ("gcc", "-DSHIFT=2", 0),
    ],
)
def test_every_build_gives_the_originals_bits(command, macros, product, rewritten, tmp_path):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", *macros.split()]
    expected, _ = output_of(PROGRAM.encode(), tmp_path, "gcc", "-ffp-contract=off", *macros.split())
    actual, taken = output_of(rewritten, tmp_path, *command.split(), "-ffp-contract=off", *flags)
    assert actual == expected
    assert taken == f"product={product} apart=1 overlapping=0 integers=1 negative=0 global=0 histogram=1"


@pytest.mark.parametrize("compiler", ["gcc -ffp-contract=fast", "clang"])
def test_exact_mode_fuses_nothing_whatever_the_compiler_would(compiler, tmp_path):
    source = b"""#include <stdio.h>
double left(int n, const double *a, double c) { double s = c; for (int i = 0; i < n; i++) s += a[i] * a[i]; return s; }
int main(void) { volatile double a = 1 + 0x1p-30; printf("%a", left(1, (double[]){a}, -1 - 0x1p-29)); }
"""
    (tmp_path / "in.c").write_bytes(source)
    text = tw.optimize_c(tmp_path / "in.c").text
    # Every AArch64 processor can fuse, and Clang 14 refuses -march=native there.
    fusing = ["-march=native"] if platform.machine() == "x86_64" else []
    assert output_of(text, tmp_path, *compiler.split(), "-O2", *fusing)[0] == "0x0p+0"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for (i = 0; i < n; i++) { if (a[i] < 0) return; a[i] = 1; }", "return is not supported"),
        ("for (i = 0; i < n; i++) a[i] = other(i);", "the call of other"),
        ("for (i = 0; i < n; i++) *a++ = 0;", "is not known which array"),
        ("for (i = 0; i < n; i++) rows[at[i]][0] = 0;", "its rows may overlap"),
        ("for (i = 0; i < n; i++) if (a[i] > 0) rows[i][0] = 0;", "not certain which rows"),
        ("for (i = 0; i < n; i++) rows[i] = a;", "this moves a pointer"),
        ("for (i = 1; i < n; i *= 2) a[i] = 0;", "step of this loop"),
        ("for (i = 0; i < at[0]; i++) a[i] = 0;", "not an affine bound on i"),
        ("for (i = 0; i < n; i++) { a[i] = 0; i++; }", "i is changed inside its loop"),
        ("for (i = 0; i < n; i++) a[at[i]] += b[i];", "overlap with b cannot be ruled out"),
        ("for (i = 0; i < n; i++) port[i] = 0;", "volatile"),
        ("for (unsigned u = 9; u >= 0; u--) a[u] = 0;", "wraps around"),
        (
            "double late = 0; for (i = 0; i < n; i++) late += a[i];\n#pragma endscop\na[0] = late;\n#pragma scop",
            "late is declared",
        ),
        ("#pragma omp for\nfor (i = 0; i < n; i++) a[i] = 0;", "#pragma omp for"),
        ("#ifdef FAST\nn = 0;\n#endif\nfor (i = 0; i < n; i++) a[i] = 0;", "#ifdef FAST"),
    ],
)
def test_a_region_that_cannot_be_analysed_is_left_with_its_reason(body, reason, tmp_path):
    head = "double other(int);\nvoid f(int n, double *a, double *b, double **rows, int *at, volatile int *port) {"
    (path := tmp_path / "in.c").write_text(f"{head}\nint i;\n#pragma scop\n{body}\n#pragma endscop\n}}\n")
    result = tw.optimize_c(path)
    assert result.text == path.read_bytes()
    assert reason in result.regions[0].reason.what and result.regions[0].reason.where == f"{path}:5"


def test_the_rest_of_a_file_keeps_its_bytes(tmp_path):
    before, loop = b"/* caf\xe9 */\r\nvoid f(int n, int *a) {\r\n", b"\tfor (int i = 0; i < n; i++) a[i] = i;\r\n"
    (path := tmp_path / "my file.c").write_bytes(
        b"\xef\xbb\xbf" + before + b"#pragma scop\r\n" + loop + b"#pragma endscop\r\n}"
    )
    text = tw.optimize_c(path).text
    assert text.startswith(b"\xef\xbb\xbf//") and before in text and loop in text
    assert b"\n" not in text.replace(b"\r\n", b"")
    assert output_of(text + b"int main(void) { int a[3]; f(3, a); return a[2] - 2; }", tmp_path, "gcc") == ("", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("void f(void) {\n#pragma scop\n}", "in.c:2: this region has no end"),
        ("#pragma scop\nint a;\n#pragma endscop", "in.c:1: this region is not inside one function"),
        ('#include "absent.h"', "in.c:1: 'absent.h' file not found\n  Pass its folder with -I."),
        ("void f(void) { for (;;) }", "in.c:1: expected statement"),
        ("void f(void) { for (;;); } void g(void) { for (;;); }", "has no marked region, and loops in 'f', 'g'"),
    ],
)
def test_a_file_that_cannot_be_read(text, message, tmp_path):
    (tmp_path / "in.c").write_text(text + "\n")
    with pytest.raises(tw.TilewrightError) as raised:
        tw.optimize_c(tmp_path / "in.c")
    assert message in str(raised.value)


SWAPPING = r"""#include <stdio.h>
#include <string.h>
#define ROWS _Pragma("omp parallel for")
#define AGAIN a[7] = 0; for (i = 0; i < n; i++)
static int taken; static float u[40 * 50], v[40 * 50];
static void heat(int n, int m, int steps, float *a, float *b) {
  int t = 0, i, j;
  while (t++ < steps) { /* ; */
    #pragma omp parallel for \
        private(j)
    for (i = 1; i < n - 1; i++)
      for (j = 1; j < m - 1; j++) b[i * m + j] = a[(i - 1) * m + j] / 2 + a[i * m + j + 1]; // first }
    #pragma omp parallel for
    for (int k = 0; k < m; k++) b[k] = 1;
    float *swap = a; a = b; b = swap;
    if (t % 2) { for (i = 0; i < n; i++) for (j = 0; j < m; j++) a[i * m + j] *= 0.75f; printf("%d /* ", i); }
    else for (i = 0; i < n; i++) for (j = 0; j < m; j++) a[i * m + j] += 1;
    ROWS for (int y = 0; y < n; y++) for (int x = 0; x < m; x++) a[y * m + x] -= 2;
    for (i = 0; i < 2; i++) for (j = 0; j < 2; j++) a[2 * i + j] = 0;
    AGAIN for (j = 0; j < m; j++) a[i * m + j] += 3;
  }
}
int main(void) {
  for (int i = 0; i < 2000; i++) u[i] = i % 13;
  heat(40, 50, 3, u, v);
  for (int i = 0; i < 2000; i++) printf("%a %a\n", u[i], v[i]);
  fprintf(stderr, "%d", taken);
}
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_nests_in_a_time_loop_that_swaps_pointers_are_optimized(ending, tmp_path, caplog):
    (path := tmp_path / "in.c").write_bytes(SWAPPING.replace("\n", ending).encode())
    result = tw.optimize_c(f"{path}:heat")
    assert [(x.where, x.reason) for x in result.regions] == [(f"{path}:11", None), (f"{path}:16", None)]
    assert "`++` is inside an expression" in result.regions[0].changes[-1]
    assert caplog.text.count("these loops used OpenMP") == 1
    counted = result.text.replace(b"  return 1;", b"  return ++taken;")
    expected, _ = output_of(path.read_bytes(), tmp_path, "gcc", "-ffp-contract=off")
    assert output_of(counted, tmp_path, "gcc", "-fopenmp", "-ffp-contract=off") == (expected, "5")
