// The target that runs shaders: the host's CPU, with the C runtime beside this folder.
#include "mtl_exchange.h"

// Four address spaces that clang keeps apart and that all convert to __generic, so that structs copy between them.
// The names are crossed on purpose: nothing can be copied out of __constant, and numbered spaces go unchecked.
#define device __local
#define threadgroup __attribute__((opencl_global_host))
#define constant const __global
#define thread __private
// A method cannot have an attribute for its address space. One without a space takes an object in any.
#define MTL_THREADGROUP_METHOD
#define MTL_DEVICE_METHOD device

#define MTL_ENTRY extern "C" __attribute__((visibility("default")))
#define MTL_LIBM(name) __builtin_##name##f

extern "C" {
void* mtl_buffer(int index);
unsigned mtl_builtin(int index, int axis);
unsigned mtl_lane();
void mtl_barrier(int line, bool whole_group, int mem_flags);
mtl_exchange* mtl_offer(int line, const void* sixteen_bytes, bool needs_every_lane);
void* mtl_threadgroup_variable(const void* key, unsigned long size);
void* mtl_threadgroup_argument(int index);
void mtl_check_atomic(unsigned long address, unsigned long size, bool write);
}

// The caller's line tells one SIMD operation or barrier from another.
#define MTL_LINE int line = __builtin_LINE()

// For functions that touch the runtime's own memory, which no shader may.
#define MTL_UNCHECKED __attribute__((no_sanitize("kernel-address", "undefined")))

// For methods of values that live in registers: checking `this` would double the time to compile.
#define MTL_INLINE __attribute__((always_inline, no_sanitize("alignment")))

template <class Variable> void* mtl_threadgroup_storage() {
  static char key;
  return mtl_threadgroup_variable(&key, sizeof(Variable));
}

// One value from each lane of the SIMD group.
template <class T> struct alignas(16) mtl_slot { T value; };

template <class T> struct mtl_lanes {
  static_assert(sizeof(mtl_slot<T>) == sizeof(mtl_exchange::values[0]));
  mtl_exchange* exchange;

  MTL_UNCHECKED mtl_lanes(T mine, int line, bool needs_every_lane = false) {
    const mtl_slot<T> slot = {mine};
    exchange = mtl_offer(line, &slot, needs_every_lane);
  }
  MTL_UNCHECKED unsigned active() const { return exchange->active; }
  MTL_UNCHECKED T of(unsigned lane) const { return ((mtl_slot<T>*)exchange->values)[lane].value; }

  // The first lane to arrive combines the active lanes as a tree, and leaves the result for the others.
  template <class Combine> MTL_UNCHECKED T reduce(Combine combine) const {
    mtl_slot<T>* slots = (mtl_slot<T>*)exchange->values;
    unsigned held = exchange->active;
    for (unsigned step = 1; step < 32 && !exchange->combined; step *= 2) {
      for (unsigned lane = 0; lane < 32; lane += 2 * step) {
        if (!(held >> (lane + step) & 1)) continue;
        slots[lane].value = held >> lane & 1 ? combine(of(lane), of(lane + step)) : of(lane + step);
        held |= 1u << lane;
      }
    }
    exchange->combined = true;
    return of(0);
  }
};
