// What the C runtime offers to the headers.
#include "mtl_exchange.h"

extern "C" {
void* mtl_buffer(int index);
unsigned mtl_builtin(int index, int axis);
unsigned mtl_lane();
void mtl_barrier(int line, bool whole_group, int mem_flags);
mtl_exchange* mtl_offer(int line, const void* sixteen_bytes, bool needs_every_lane);
void* mtl_threadgroup_variable(const void* key, unsigned long size);
void mtl_check_atomic(unsigned long address, unsigned long size, bool write);
}

// The caller's line tells one SIMD operation or barrier from another.
#define MTL_LINE int line = __builtin_LINE()

// For functions that touch the runtime's own memory, which no shader may.
#define MTL_UNCHECKED __attribute__((no_sanitize("kernel-address", "undefined")))

// For methods of values that live in registers: checking `this` would double the time to compile.
#define MTL_INLINE __attribute__((always_inline, no_sanitize("alignment")))
