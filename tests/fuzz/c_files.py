"""Damaged C files, and the two ways in which they are read."""

from tests.frontend.c.random_c import HEADER, Writer
from tilewright.api.c_nests import c_function
from tilewright.frontend.c.clang import Unsupported, read_c
from tilewright.frontend.c.regions import marked_regions
from tilewright.frontend.c.sized import sized_nest
from tilewright.tree.verifier import verify_function

_WORDS = """i j n w A x F s r 0 -1 1e9 2147483647 1ul<<63 'a' 2.5L n*m n/m i++ *x &s x+1 F[0] A[i] (char)i (_Bool)s
sizeof(A) sizeof(s) (i,j) (r=1) ({i;}) i?:1 !x -i ~n abs(i) whole(s) "text" (int[]){1}[0]""".split()  # noqa: SIM905
_LINES = [
    *("int q[2] = {1};", "double *p = &s;", "static int c;", "float t[n]; t[0] = 1;", "continue;", "return 1;", ";"),
    *(
        "for (;;);",
        "n--;",
        "x = 0;",
        "s;",
        "int n = 3;",
        "typedef int T;",
        "here:;",
        "{ int i; x[0] = i; }",
        "#pragma scop",
    ),
]


def damaged_c(rng):
    head, body = Writer(rng.randrange(10**6)).function().split("#pragma scop\n")
    lines = body.split("\n")
    place = rng.randrange(len(lines) - 3)
    if rng.random() < 0.4:
        lines.insert(place, rng.choice(_LINES))
    else:
        names = [n for n, c in enumerate(lines[place]) if c in "ijknm013" and not (lines[place] + " ")[n + 1].isalnum()]
        for n in rng.sample(names, min(len(names), 1)):
            lines[place] = f"{lines[place][:n]}({rng.choice(_WORDS)}){lines[place][n + 1 :]}"
    header = HEADER.replace("#include <math.h>\n#include <stdlib.h>\n", "")  # They take most of the time.
    return {"nest.c": "\n".join([header, head, "#pragma scop", *lines]).encode()}


def read_c_file(folder):
    source = read_c(str(folder / "nest.c"))
    for region in marked_regions(source):
        try:
            verify_function(sized_nest(region, {})[0])
        except Unsupported as error:
            raise source.refusal(error) from None
    verify_function(c_function(folder / "nest.c", {}, {"w": 99, "n": 9, "m": 8}, {}, []))
