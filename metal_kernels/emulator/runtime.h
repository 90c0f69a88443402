// What scheduler.c, memory.c and faults.c share. They are linked into every compiled shader.
#pragma once
#define _GNU_SOURCE
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A function constant that has no value is a reference to this address, as in include/mtl_entry.h.
enum { UNSET_CONSTANT = 64 };

enum { LANES = 32, MAX_THREADS = 1024, MAX_BUFFERS = 31, MAX_THREADGROUP_BYTES = 32768, STACK_BYTES = 256 << 10 };

// In the order of BUILTINS in signature.py.
enum {
  IN_GRID, IN_GROUP, GROUP, GRID_SIZE, GROUP_SIZE, FULL_SIZE, GROUPS, INDEX, LANE, SIMD, SIMDS, WIDTH, QUAD_LANE, QUAD,
  BUILTINS
};

// A barrier's mem_flags has bit 1 << space set for each space that it orders.
typedef enum { DEVICE, THREADGROUP, SPACES } Space;

// Buffer, Counts and Dispatch are mirrored in dispatch.py.
typedef struct {
  uintptr_t start;
  size_t size;
  const uint8_t* present;  // for a view with gaps, whether each byte belongs to it; otherwise NULL
  bool writable;
  bool watched;  // for races
} Buffer;

typedef struct {
  uint64_t loaded[MAX_BUFFERS], stored[MAX_BUFFERS];  // bytes, summed over all threads
  uint64_t threadgroup_loaded, threadgroup_stored, threadgroup_memory;
  uint64_t threadgroups, barriers, matrix_products;
} Counts;

typedef struct {
  void (*kernel)(void);
  char* stacks;
  double time_limit;
  uint32_t grid[3], group_size[3];
  uint32_t threadgroup_lengths[MAX_BUFFERS];  // of the [[threadgroup(i)]] arguments
  bool strict;
  Counts* counts;  // where to report them, or NULL
  uint32_t buffer_count;
  Buffer buffers[MAX_BUFFERS];
} Dispatch;

typedef struct {
  uint32_t builtin[BUILTINS][3];
  char* stack;
  enum { READY, AT_SIMD_OPERATION, AT_BARRIER, DONE } state;
  bool started;
  int line;       // where it waits
  int mem_flags;  // of the barrier where it waits
  jmp_buf context;
} Thread;

// Logical time, which advances when a threadgroup begins and at each barrier.
typedef struct {
  uint64_t now, group_began, group_barrier[SPACES], simd_barrier[MAX_THREADS / LANES][SPACES];
} Clock;

// scheduler.c
extern const Dispatch* dispatch;
extern Thread* current;
extern Clock logical_clock;
extern Counts counts;
void run_grid(void);
void keep_in_step(void);

// memory.c
void memory_begin_dispatch(void);
void memory_end_group(void);
void memory_end_dispatch(void);

// faults.c
_Noreturn void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
