/* Multiply-adds on registers alone, in enough independent chains to keep every unit busy. */

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

enum { CHAINS = VECTOR_REGISTERS - 4 };

/* Gives the number of scalar multiply-adds done. `sink` keeps the compiler from dropping them. */
long multiply_adds(long steps, float factor, float* sink) {
  Vector sums[CHAINS];
#pragma GCC unroll 32
  for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = (Vector){0} + (float)chain;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = sums[chain] * factor + factor;
  }
#pragma GCC unroll 32
  for (int chain = 0; chain < CHAINS; ++chain) __builtin_memcpy(sink + chain * 16, &sums[chain], sizeof(Vector));
  return steps * CHAINS * (long)(sizeof(Vector) / sizeof(float));
}
