// Checks every load and store. clang's address instrumentation calls the hooks at the end of this file.
// A race is found from who last touched each byte, so it shows whatever order the threads happen to run in.
#include "runtime.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

// Threadgroup variables lie in an arena, with gaps between them that catch an overrun.
enum { MAX_VARIABLES = 64, GAP = 256, ARENA_BYTES = MAX_THREADGROUP_BYTES + (MAX_VARIABLES + 1) * GAP };
enum { SEVERAL = 0xff, HINTS = 1024 };

typedef struct {
  uint64_t time : 48, simd : 8, lane : 8;  // a time of 0 means never
} Access;

typedef struct {
  Access write, read;
} History;

typedef struct {
  uintptr_t start;
  size_t size;
} Range;

static _Alignas(64) char arena[ARENA_BYTES];
static History arena_history[ARENA_BYTES];
static struct {
  const void* key;
  Range range;
} variables[MAX_VARIABLES];
static size_t variable_count, threadgroup_bytes;
static Thread* read_unwritten_memory;

static History* buffer_history[MAX_BUFFERS];
static Range constants;     // the part of the shader's own library that it is known to read
static Range hints[HINTS];  // by call site: the last range that needed no check but its bounds

static inline bool holds(Range range, uintptr_t at, size_t size) {
  return at - range.start < range.size && size <= range.size - (at - range.start);
}

static const char* verb(bool write) { return write ? "write" : "read"; }

// Whether nothing orders an earlier access before the current thread's.
static inline bool unordered(Access earlier, Access mine, Space space) {
  if (earlier.time < logical_clock.group_began) return space == DEVICE && earlier.time;
  if (earlier.time < logical_clock.group_barrier[space]) return false;
  if (earlier.simd != mine.simd) return true;
  return earlier.lane != mine.lane && earlier.time >= logical_clock.simd_barrier[mine.simd][space];
}

static inline History after_access(History byte, bool write, Space space) {
  const Access mine = {logical_clock.now, current->builtin[SIMD][0], current->builtin[LANE][0]};
  const bool after_write = unordered(byte.write, mine, space), after_read = unordered(byte.read, mine, space);
  if (after_write || (write && after_read)) {
    fail(space == DEVICE ? "race: %s of device memory that another thread %s, with nothing to order the two"
                         : "missing barrier: %s of threadgroup memory that another thread %s since the last one",
         verb(write), after_write ? "wrote" : "read");
  }
  if (write) {
    byte.write = mine;
  } else if (!after_read) {
    byte.read = mine;
  } else if (byte.read.time >= logical_clock.group_began) {
    byte.read = (Access){mine.time, byte.read.simd == mine.simd ? mine.simd : SEVERAL, SEVERAL};
  }
  return byte;
}

// The bytes of one value nearly always share their history, and then they share the verdict.
static inline void record(History* byte, size_t size, bool write, Space space) {
  for (const History* end = byte + size; byte < end;) {
    const History before = *byte, after = after_access(before, write, space);
    do *byte++ = after;
    while (byte < end && !memcmp(byte, &before, sizeof before));
  }
}

static void check_threadgroup(uintptr_t at, size_t size, bool write, bool atomic) {
  size_t i = 0;
  while (i < variable_count && !holds(variables[i].range, at, size)) ++i;
  if (i == variable_count) fail("out of bounds: %s beside a threadgroup variable", verb(write));
  *(write ? &counts.threadgroup_stored : &counts.threadgroup_loaded) += size;
  if (!dispatch->strict) return keep_in_step();
  History* bytes = arena_history + (at - (uintptr_t)arena);
  if (atomic) {
    if (bytes->write.time < logical_clock.group_began) bytes->write.time = logical_clock.group_began;
    return;
  }
  // The first byte decides, because the padding in a struct is never written.
  const bool written = bytes->write.time >= logical_clock.group_began;
  if (!write && !written && !read_unwritten_memory) read_unwritten_memory = current;
  record(bytes, size, write, THREADGROUP);
}

// The buffer that allows this access, or -1. Views of one tensor may interleave or coincide.
static int find_buffer(uintptr_t at, size_t size, bool write) {
  int found = -1;
  for (uint32_t i = 0; i < dispatch->buffer_count; ++i) {
    const Buffer* buffer = &dispatch->buffers[i];
    if (!holds((Range){buffer->start, buffer->size}, at, size)) continue;
    if (buffer->present && memchr(buffer->present + (at - buffer->start), 0, size)) continue;
    if (buffer->writable) return i;
    if (!write) found = i;
  }
  return found;
}

static bool is_constant(uintptr_t at, size_t size) {
  if (holds(constants, at, size)) return true;
  Dl_info ours, theirs;
  if (!dladdr((void*)at, &theirs) || !dladdr(arena, &ours) || ours.dli_fbase != theirs.dli_fbase) return false;
  constants = (Range){(uintptr_t)ours.dli_fbase, at + size - (uintptr_t)ours.dli_fbase};
  return true;
}

static _Noreturn void fail_out_of_bounds(uintptr_t at, size_t size, bool write) {
  uint32_t nearest = 0;
  long least = INT64_MAX;
  for (uint32_t i = 0; i < dispatch->buffer_count; ++i) {
    const long half = dispatch->buffers[i].size / 2;
    const long distance = labs((long)(at - dispatch->buffers[i].start) - half) - half;
    if (distance < least) nearest = i, least = distance;
  }
  const Buffer* buffer = &dispatch->buffers[nearest];
  const char* detail = "";
  if (holds((Range){buffer->start, buffer->size}, at, size)) {
    detail = write && !buffer->writable ? " and is read-only" : " and a gap there";
  }
  fail("out of bounds: %s of %zu bytes at offset %ld of buffer %u, which has %zu bytes%s", verb(write), size,
       (long)(at - buffer->start), nearest, buffer->size, detail);
}

static __attribute__((noinline)) void check_fully(uintptr_t at, size_t size, bool write, bool atomic, Range* hint) {
  if (holds((Range){(uintptr_t)arena, ARENA_BYTES}, at, size)) return check_threadgroup(at, size, write, atomic);
  const int index = find_buffer(at, size, write);
  if (index < 0) {
    if (at == UNSET_CONSTANT) fail("unset function constant: the kernel reads one that `constants` does not name");
    if (size && (write || !is_constant(at, size))) fail_out_of_bounds(at, size, write);
    return;
  }
  const Buffer* buffer = &dispatch->buffers[index];
  (write ? counts.stored : counts.loaded)[index] += size;
  if (buffer->watched) {
    if (!atomic) record(buffer_history[index] + (at - buffer->start), size, write, DEVICE);
  } else if (!dispatch->counts && !buffer->present && (write || !buffer->writable)) {
    *hint = (Range){buffer->start, buffer->size};
  }
}

static inline void check(uintptr_t at, size_t size, bool write, const void* site) {
  Range* hint = &hints[(uintptr_t)site % (HINTS / 2) * 2 + write];
  if (holds(*hint, at, size) || !current || holds((Range){(uintptr_t)current->stack, STACK_BYTES}, at, size)) return;
  check_fully(at, size, write, false, hint);
}

void memory_begin_dispatch(void) {
  memset(hints, 0, sizeof hints);
  variable_count = threadgroup_bytes = 0;
  read_unwritten_memory = NULL;
  for (uint32_t i = 0; i < dispatch->buffer_count; ++i) {
    if (!dispatch->buffers[i].watched) continue;
    buffer_history[i] = calloc(dispatch->buffers[i].size + 1, sizeof(History));
    if (!buffer_history[i]) fail("the host has no memory left for the checks on buffer %u", i);
  }
}

// Reported last, because a missing barrier is the likelier cause and shows only when the writer runs.
void memory_end_group(void) {
  if (!read_unwritten_memory) return;
  current = read_unwritten_memory;
  fail("uninitialised: read of threadgroup memory that no thread had written");
}

void memory_end_dispatch(void) {
  for (int i = 0; i < MAX_BUFFERS; ++i) {
    free(buffer_history[i]);
    buffer_history[i] = NULL;
  }
}

// What the headers call.

void* mtl_threadgroup_variable(const void* key, size_t size) {
  for (size_t i = 0; i < variable_count; ++i) {
    if (variables[i].key == key) return (void*)variables[i].range.start;
  }
  const size_t offset = threadgroup_bytes + (variable_count + 1) * GAP;
  counts.threadgroup_memory = threadgroup_bytes += (size + 15) / 16 * 16;
  if (threadgroup_bytes > MAX_THREADGROUP_BYTES) {
    fail("limit: %zu bytes of threadgroup memory, of %d at most", threadgroup_bytes, MAX_THREADGROUP_BYTES);
  }
  if (variable_count == MAX_VARIABLES) fail("limit: the emulator holds %d threadgroup variables", MAX_VARIABLES);
  variables[variable_count].key = key;
  variables[variable_count++].range = (Range){(uintptr_t)arena + offset, size};
  return memset(arena + offset, 0xff, size);  // NaN until written
}

void* mtl_threadgroup_argument(int index) {
  return mtl_threadgroup_variable(&dispatch->threadgroup_lengths[index], dispatch->threadgroup_lengths[index]);
}

void mtl_check_atomic(uintptr_t at, size_t size, bool write) { check_fully(at, size, write, true, &(Range){0}); }

// What the instrumentation calls.

#define SITE __builtin_return_address(0)
#define HOOKS(suffix, size, ...)                                                                    \
  void __asan_load##suffix##_noabort(uintptr_t at, ##__VA_ARGS__) { check(at, size, false, SITE); } \
  void __asan_store##suffix##_noabort(uintptr_t at, ##__VA_ARGS__) { check(at, size, true, SITE); }
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(N, size, size_t size)

void __asan_handle_no_return(void) {}

void* __asan_memset(void* to, int byte, size_t size) {
  check((uintptr_t)to, size, true, SITE);
  return memset(to, byte, size);
}

void* __asan_memmove(void* to, const void* from, size_t size) {
  check((uintptr_t)from, size, false, SITE);
  check((uintptr_t)to, size, true, SITE);
  return memmove(to, from, size);
}

void* __asan_memcpy(void* to, const void* from, size_t size) { return __asan_memmove(to, from, size); }
