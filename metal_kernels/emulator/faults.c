// The way in from Python, and the way back: a fault, a crash or an endless loop becomes a message.
#include "runtime.h"

#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/time.h>

static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS };

static sigjmp_buf failure;
static char message[512];
static pthread_t dispatcher;
static uint64_t group_at_last_tick;

void fail(const char* format, ...) {
  char cause[400];
  va_list values;
  va_start(values, format);
  vsnprintf(cause, sizeof cause, format, values);
  va_end(values);
  const uint32_t* at = current ? current->builtin[IN_GRID] : (uint32_t[3]){0};
  snprintf(message, sizeof message, current ? "%s (thread %u, %u, %u of the grid)" : "%s", cause, at[0], at[1], at[2]);
  siglongjmp(failure, 1);
}

// clang's checks for undefined behaviour call these; no sanitiser library is linked.
typedef struct {
  const char* file;
  uint32_t line;
} Site;

#define REPORT(check, text) \
  void __ubsan_handle_##check##_abort(const Site* site) { fail(text " at %s:%u", site->file, site->line); }
REPORT(out_of_bounds, "out of bounds: array index")
REPORT(type_mismatch_v1, "misaligned access")
REPORT(divrem_overflow, "integer division by zero")

static void on_signal(int number) {
  if (number != SIGVTALRM) fail("crash: signal %d, from a stack overflow or a wild access", number);
  if (!pthread_equal(pthread_self(), dispatcher)) {
    pthread_kill(dispatcher, number);  // a timer's signal goes to any thread of the process
  } else if (group_at_last_tick == logical_clock.group_began) {
    fail("limit: one threadgroup ran for more than %g s", dispatch->time_limit);
  } else {
    group_at_last_tick = logical_clock.group_began;
  }
}

// Returns NULL, or what went wrong.
__attribute__((visibility("default"))) const char* mtl_dispatch(const Dispatch* request) {
  static char signal_stack[STACK_BYTES];
  const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK | SA_NODEFER | SA_RESTART};
  const long microseconds = request->time_limit * 1e6;
  const struct timeval tick = {microseconds / 1000000, microseconds % 1000000};
  struct sigaction actions_before[SIGNAL_COUNT];
  struct itimerval timer_before;
  stack_t stack_before;

  dispatch = request;
  dispatcher = pthread_self();
  message[0] = 0;
  group_at_last_tick = 0;
  sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, &stack_before);
  for (int i = 0; i < SIGNAL_COUNT; ++i) sigaction(SIGNALS[i], &action, &actions_before[i]);
  setitimer(ITIMER_VIRTUAL, &(struct itimerval){tick, tick}, &timer_before);

  if (!sigsetjmp(failure, true)) {
    counts = (Counts){0};
    memory_begin_dispatch();
    run_grid();
    if (request->counts) *request->counts = counts;
  }

  setitimer(ITIMER_VIRTUAL, &timer_before, NULL);
  current = NULL;
  memory_end_dispatch();
  for (int i = 0; i < SIGNAL_COUNT; ++i) sigaction(SIGNALS[i], &actions_before[i], NULL);
  sigaltstack(&stack_before, NULL);
  return message[0] ? message : NULL;
}
