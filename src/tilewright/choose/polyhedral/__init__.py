"""The chooser for loop nests, which starts from the affine schedules that isl finds.

- A loop that returns to more data than L2 holds, such as a stencil's time loop, is tiled with the loops inside it.
- A matrix product, or the part of an LU or Cholesky tile that is one, gets packed operands and a register tile.
- Sums along rows, sums down columns and filters keep several sums in registers.
- A loop without dependences moves inside loops that wait or stride, as their vector loop.
- A short loop runs inside the sum that follows it, while each addition waits for the last.
- Sweeps over the same large arrays are fused row by row.
- Integer `min` and `max` updates of a table are reordered to run along rows, which does not change the result.
- An inner loop in which each iteration waits for the last gives way to another loop, or to a wavefront of eight rows.
- A transposition writes a strip of rows side by side, or is tiled by cache lines.
- An inner loop is split into ranges that need no tests or clamps, and loops of up to 7 iterations are unrolled.
- Threads share an outer loop that carries no dependence, or else each wavefront of tiles. A stencil's tiles are then
  diamonds, so that all of the first front start at once.

Every module here imports islpy, which is slow, so other packages import them inside the functions that need them.
"""
