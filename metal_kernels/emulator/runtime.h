// What scheduler.c, memory.c and faults.c share. They are linked into every compiled shader.
#pragma once
#define _GNU_SOURCE
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LANES = 32, MAX_THREADS = 1024, MAX_BUFFERS = 31, MAX_THREADGROUP_BYTES = 32768, STACK_BYTES = 256 << 10 };

// In the order of BUILTINS in signature.py.
enum { IN_GRID, IN_GROUP, GROUP, GRID_SIZE, GROUP_SIZE, FULL_SIZE, GROUPS, INDEX, LANE, SIMD, SIMDS, WIDTH, BUILTINS };

// A barrier's mem_flags has bit 1 << space set for each space that it orders.
typedef enum { DEVICE, THREADGROUP, SPACES } Space;

// Buffer and Dispatch are mirrored in dispatch.py.
typedef struct {
  uintptr_t start;
  size_t size;
  const uint8_t* present;  // for a view with gaps, whether each byte belongs to it; otherwise NULL
  bool writable;
  bool watched;  // for races
} Buffer;

typedef struct {
  void (*kernel)(void);
  char* stacks;
  double time_limit;
  uint32_t grid[3], group_size[3];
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
void run_grid(void);

// memory.c
void memory_begin_dispatch(void);
void memory_end_group(void);
void memory_end_dispatch(void);

// faults.c
_Noreturn void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
