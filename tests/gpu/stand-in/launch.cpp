// Runs a kernel on the CPU: its blocks one after another, and each block's threads as coroutines.
//
// A thread runs until it meets a barrier, and a warp until it meets a barrier of the whole block. So threads are as far
// apart as they can ever be, and a missing barrier gives a wrong number. Which of them is ahead changes from launch to
// launch: first the lowest, then the highest, then any. STAND_IN_ORDER=forward, backward or shuffled fixes one order.
#include "launch.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
bool has_faulted;

namespace {
constexpr size_t STACK_BYTES = 128 << 10, SHARED_BYTES = 256 << 10;

struct Copy {
  void *to;
  const void *from;
  size_t bytes;
  unsigned group;
};

struct Thread {
  enum { READY, AT_WARP, AT_BLOCK, DONE } state;
  uint3 index;
  bool has_started;
  jmp_buf place;
  void (*action)(void **);
  void *operands;
  std::vector<Copy> copies;
  unsigned closed_groups;
} threads[1024], *current;

jmp_buf scheduler;
const Kernel *running;
void **arguments;
char *shared_start, *shared_end;

void yield() {
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    running->call(running->function, arguments);
    if (!current->copies.empty()) fault("a thread ends before its copies have arrived");
    current->state = Thread::DONE;
    yield();
  }
}

// Memory with a page on either side that faults.
char *guarded(size_t bytes) {
  char *start = static_cast<char *>(mmap(nullptr, bytes + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) + 4096;
  return mprotect(start, bytes, PROT_READ | PROT_WRITE), start;
}

void start(Thread &thread) {
  static ucontext_t context;
  getcontext(&context);
  // Stacks that all began at the same place in a page would share a few cache sets.
  context.uc_stack = {guarded(STACK_BYTES), 0, STACK_BYTES - (&thread - threads) % 64 * 320};
  makecontext(&context, serve, 0);
  thread.has_started = true;
  setcontext(&context);
}

void resume(Thread &thread) {
  current = &thread, threadIdx = thread.index;
  if (_setjmp(scheduler)) return;
  if (thread.has_started) _longjmp(thread.place, 1);
  start(thread);
}

void report(const char *message) {
  fprintf(stderr, "stand-in: %s faults in block (%u, %u, %u): %s\n", running->name, blockIdx.x, blockIdx.y, blockIdx.z,
          message);
  has_faulted = true;
}

enum Order { FORWARD, BACKWARD, SHUFFLED };

Order next_order() {
  static unsigned launches;
  static const char *fixed = getenv("STAND_IN_ORDER");
  if (!fixed) return Order(launches++ % 3);
  return !strcmp(fixed, "forward") ? FORWARD : !strcmp(fixed, "backward") ? BACKWARD : SHUFFLED;
}

std::vector<unsigned> ordered(size_t count, Order order) {
  static std::minstd_rand random;
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == BACKWARD) std::reverse(indices.begin(), indices.end());
  if (order == SHUFFLED) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

// Runs a warp of `count` lanes until each has ended or waits for the block.
void run_warp(Thread *lanes, unsigned count, const std::vector<unsigned> &order) {
  for (;;) {
    unsigned waiting = 0;
    for (unsigned lane : order) {
      if (lane >= count || lanes[lane].state != Thread::READY) continue;
      resume(lanes[lane]);
      if (has_faulted) return;
      waiting += lanes[lane].state == Thread::AT_WARP;
    }
    if (waiting == 0) return;
    void *operands[32];
    for (unsigned lane = 0; lane < 32; lane++) {
      if (waiting < 32 || lanes[lane].action != lanes[0].action)
        return report("only some lanes reach a warp's instruction");
      operands[lane] = lanes[lane].operands, lanes[lane].state = Thread::READY;
    }
    lanes[0].action(operands);
  }
}

void run_block(Order order) {
  unsigned count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned i = 0; i < count; i++) {
    threads[i].state = Thread::READY;
    threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
  }
  // Every float in new shared memory is NaN, so that reading it before writing shows.
  memset(shared_start, 0xff, shared_end - shared_start);
  for (bool is_waiting = true; is_waiting;) {
    auto lanes = ordered(32, order);
    for (unsigned warp : ordered((count + 31) / 32, order)) {
      run_warp(threads + 32 * warp, std::min(32u, count - 32 * warp), lanes);
      if (has_faulted) return;
    }
    is_waiting = false;
    for (unsigned i = 0; i < count; i++) {
      if (threads[i].state == Thread::AT_BLOCK) threads[i].state = Thread::READY, is_waiting = true;
    }
  }
}
}  // namespace

void fault(const char *format, ...) {
  char message[256];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  report(message);
  _longjmp(scheduler, 1);
}

void wait_for_block() {
  current->state = Thread::AT_BLOCK;
  yield();
}

void run_as_warp(void (*action)(void **), void *own) {
  current->state = Thread::AT_WARP, current->action = action, current->operands = own;
  yield();
}

void *dynamic_shared(size_t bytes) {
  if (bytes > size_t(shared_end - shared_start))
    fault("it needs %zu bytes of shared memory, and was given fewer", bytes);
  return shared_start;
}

void check_shared(const void *address, size_t bytes) {
  auto *start = static_cast<const char *>(address);
  if (start < shared_start || start + bytes > shared_end) fault("an address is outside its shared memory");
  if (reinterpret_cast<size_t>(address) % bytes) fault("an address in shared memory is not aligned");
}

void start_copy(void *to, const void *from, size_t bytes) {
  memset(to, 0xff, bytes);
  current->copies.push_back({to, from, bytes, current->closed_groups});
}

void close_copy_group() { current->closed_groups++; }

void finish_copies(unsigned pending_groups) {
  auto &copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && current->closed_groups - copy->group > pending_groups; copy++) {
    memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void launch(const Kernel &kernel, dim3 grid, dim3 block, size_t shared_bytes, void **given) {
  static char *const shared_limit = guarded(SHARED_BYTES) + SHARED_BYTES;
  shared_start = shared_limit - (shared_bytes + 15) / 16 * 16, shared_end = shared_start + shared_bytes;
  running = &kernel, arguments = given, gridDim = grid, blockDim = block;
  Order order = next_order();
  for (unsigned index : ordered(size_t(grid.x) * grid.y * grid.z, order)) {
    blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
    run_block(order);
    if (has_faulted) return;
  }
}
