// Runs a grid: one threadgroup at a time, each thread a fiber that yields at SIMD operations and barriers.
#include "runtime.h"

#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "include/mtl_exchange.h"

typedef struct {
  struct mtl_exchange exchanges[2];  // lanes fill one while slower lanes still read the other
  int filling;
} SimdGroup;

const Dispatch* dispatch;
Thread* current;
Clock logical_clock;
Counts counts;

static Thread threads[MAX_THREADS];
static SimdGroup simd_groups[MAX_THREADS / LANES];
static jmp_buf scheduler;

static void wait_at(int state, int line, int mem_flags) {
  current->state = state;
  current->line = line;
  current->mem_flags = mem_flags;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

// Gives the other lanes a turn. Before each access to threadgroup memory, that makes a SIMD group run in lockstep.
void keep_in_step(void) { wait_at(READY, 0, 0); }

static void fiber(void) {
  for (;;) {
    dispatch->kernel();
    wait_at(DONE, 0, 0);
  }
}

// ucontext only starts a fiber: swapcontext would make a system call at each switch.
static void start_fiber(Thread* thread) {
  static ucontext_t context;
  if (!thread->stack) {
    thread->stack = dispatch->stacks + (2 * (thread - threads) + 1) * STACK_BYTES;
    mprotect(thread->stack - STACK_BYTES, STACK_BYTES, PROT_NONE);  // an overflow faults here
  }
  thread->started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = thread->stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

static void resume(Thread* thread) {
  current = thread;
  if (_setjmp(scheduler)) return;
  if (thread->started) _longjmp(thread->context, 1);
  start_fiber(thread);
}

static void pass_barrier(uint64_t last_barrier[SPACES], int mem_flags) {
  for (int space = 0; space < SPACES; ++space) {
    if (mem_flags >> space & 1) last_barrier[space] = ++logical_clock.now;
  }
}

// Runs one SIMD group until each of its lanes is done or waits at a threadgroup barrier.
static void run_simd_group(int index, int lane_count) {
  SimdGroup* simd = &simd_groups[index];
  Thread* lanes = threads + index * LANES;
  for (;;) {
    const Thread* waiting = NULL;
    uint32_t active = 0;
    for (bool running = true; running;) {
      running = false;
      for (int i = 0; i < lane_count; ++i) {
        if (lanes[i].state == READY) resume(&lanes[i]);
        running |= lanes[i].state == READY;
      }
    }
    for (int i = 0; i < lane_count; ++i) {
      if (lanes[i].state != AT_SIMD_OPERATION) continue;
      if (waiting && waiting->line != lanes[i].line) {
        current = &lanes[i];
        fail("divergent SIMD operations: lanes wait at lines %d and %d", waiting->line, lanes[i].line);
      }
      lanes[i].state = READY;
      waiting = &lanes[i];
      active |= 1u << i;
    }
    if (!waiting) return;
    struct mtl_exchange* filled = &simd->exchanges[simd->filling];
    for (uint32_t idle = ~active; idle; idle &= idle - 1) {
      memset(filled->values[__builtin_ctz(idle)], 0xff, sizeof *filled->values);
    }
    filled->active = active;
    filled->combined = false;
    simd->filling ^= 1;
    pass_barrier(logical_clock.simd_barrier[index], waiting->mem_flags);
  }
}

static void run_group(int count) {
  logical_clock.group_began = ++logical_clock.now;
  ++counts.threadgroups;
  for (int i = 0; i < count; ++i) threads[i].state = READY;
  for (;;) {
    for (int i = 0; i < count; i += LANES) run_simd_group(i / LANES, count - i < LANES ? count - i : LANES);
    const Thread* waiting = threads;
    while (waiting < threads + count && waiting->state == DONE) ++waiting;
    if (waiting == threads + count) break;
    for (current = threads; current < threads + count; ++current) {
      if (current->state == DONE && !dispatch->strict) continue;
      if (current->state == DONE || current->line != waiting->line) {
        fail("divergent barrier: not every thread reaches line %d", waiting->line);
      }
      current->state = READY;
    }
    ++counts.barriers;
    pass_barrier(logical_clock.group_barrier, waiting->mem_flags);
  }
  memory_end_group();
}

// Gives each thread of a threadgroup its built-in values, and returns how many threads there are.
static int place_threads(uint32_t builtin[BUILTINS][3]) {
  const uint32_t *group = builtin[GROUP], *full = builtin[FULL_SIZE];
  uint32_t *size = builtin[GROUP_SIZE], *at = builtin[IN_GROUP], index = 0;
  for (int axis = 0; axis < 3; ++axis) {  // as with dispatchThreads, groups at the far edges are smaller
    const uint32_t left = dispatch->grid[axis] - group[axis] * full[axis];
    size[axis] = left < full[axis] ? left : full[axis];
  }
  builtin[SIMDS][0] = (size[0] * size[1] * size[2] + LANES - 1) / LANES;
  for (at[2] = 0; at[2] < size[2]; ++at[2]) {
    for (at[1] = 0; at[1] < size[1]; ++at[1]) {
      for (at[0] = 0; at[0] < size[0]; ++at[0], ++index) {
        uint32_t(*mine)[3] = memcpy(threads[index].builtin, builtin, sizeof threads->builtin);
        for (int axis = 0; axis < 3; ++axis) mine[IN_GRID][axis] = group[axis] * full[axis] + at[axis];
        mine[INDEX][0] = index;
        mine[LANE][0] = index % LANES;
        mine[SIMD][0] = index / LANES;
        mine[QUAD_LANE][0] = index % 4;
        mine[QUAD][0] = index / 4;
      }
    }
  }
  return index;
}

void run_grid(void) {
  uint32_t builtin[BUILTINS][3] = {[WIDTH] = {LANES}}, *groups = builtin[GROUPS], *group = builtin[GROUP];
  for (int i = 0; i < MAX_THREADS; ++i) {
    if (threads[i].started) threads[i].started = false;  // the test leaves unused pages untouched
  }
  for (int axis = 0; axis < 3; ++axis) {
    builtin[GRID_SIZE][axis] = dispatch->grid[axis];
    builtin[FULL_SIZE][axis] = dispatch->group_size[axis];
    groups[axis] = (dispatch->grid[axis] - 1) / dispatch->group_size[axis] + 1;
  }
  // Backwards, since Metal promises no order.
  for (group[2] = groups[2]; group[2]--;) {
    for (group[1] = groups[1]; group[1]--;) {
      for (group[0] = groups[0]; group[0]--;) run_group(place_threads(builtin));
    }
  }
}

// What the headers call.

void* mtl_buffer(int index) { return (void*)dispatch->buffers[index].start; }

uint32_t mtl_builtin(int index, int axis) { return current->builtin[index][axis]; }

uint32_t mtl_lane(void) { return current->builtin[LANE][0]; }

void mtl_barrier(int line, bool whole_group, int mem_flags) {
  wait_at(whole_group ? AT_BARRIER : AT_SIMD_OPERATION, line, mem_flags);
}

struct mtl_exchange* mtl_offer(int line, const void* value, bool needs_every_lane) {
  SimdGroup* simd = &simd_groups[current->builtin[SIMD][0]];
  struct mtl_exchange* exchange = &simd->exchanges[simd->filling];
  memcpy(exchange->values[mtl_lane()], value, sizeof *exchange->values);
  wait_at(AT_SIMD_OPERATION, line, 0);
  if (needs_every_lane && ~exchange->active) {
    fail("divergent SIMD operations: the simdgroup_matrix operation at line %d lacks some of its 32 lanes", line);
  }
  counts.matrix_products += needs_every_lane && !mtl_lane();
  return exchange;
}
