// One SIMD operation: each lane offers a value, and then every lane sees all 32. Shared by C and the headers.
#pragma once

struct mtl_exchange {
  __attribute__((aligned(16))) char values[32][16];  // an inactive lane holds all ones, which is a NaN
  unsigned active;                                   // a bit for each lane
  bool combined;                                     // an earlier lane has replaced the values by the result
};
