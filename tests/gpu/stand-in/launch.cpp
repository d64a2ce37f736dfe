// Runs a kernel on the CPU: its blocks one after another, and each block's threads as coroutines.
//
// A thread runs until it meets a barrier, and a warp until it meets a barrier of the whole block. So threads are as far
// apart as they can ever be, and a missing barrier gives a wrong number. Which of them is ahead changes from launch to
// launch: first the lowest, then the highest, then any. STAND_IN_ORDER=forward, backward or shuffled fixes one order.
#include "launch.h"

#include <sys/mman.h>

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

// Saves the registers that a call must keep on the present stack, leaves its top in `*from`, and goes on from the stack
// `to`. There is a switch for each lane of each warp's instruction, so this takes much of the tests' time. It ends in a
// return, which the processor predicts rightly because the next lane has mostly stopped at the same place.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void **from, void *to);
asm(R"(
  .pushsection .text
  .globl switch_stack
  .hidden switch_stack
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace {
constexpr int SAVED_REGISTERS = 6;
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
  // The top of its stack, or null until it has one.
  void *stack;
  void (*action)(void **);
  void *operands;
  std::vector<Copy> copies;
  unsigned closed_groups;
} threads[1024], *current;

void *scheduler_stack;
// The lanes of a warp that take their turns now, ending with null.
Thread *ready_lanes[33], **next_lane;
const Kernel *running;
void **arguments;
char *shared_start, *shared_end;

// Leaves the stack whose top is kept in `*from` for the next lane's, or after the last lane for the scheduler's.
inline void pass_turn(void **from) {
  Thread *next = *next_lane++;
  if (next) current = next, threadIdx = next->index;
  switch_stack(from, next ? next->stack : scheduler_stack);
}

inline void yield() { pass_turn(&current->stack); }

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

// Gives a thread a stack from which `switch_stack` returns into `serve`.
void make_stack(Thread &thread) {
  // Stacks that all began at the same place in a page would share a few cache sets.
  auto **top = reinterpret_cast<void **>(guarded(STACK_BYTES) + STACK_BYTES - (&thread - threads) % 64 * 320);
  // The last word stands for the return address of a call, so that the stack is aligned as a function expects.
  top[-2] = reinterpret_cast<void *>(serve);
  thread.stack = top - 2 - SAVED_REGISTERS;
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
    unsigned ready = 0;
    for (unsigned lane : order) {
      if (lane < count && lanes[lane].state == Thread::READY) ready_lanes[ready++] = &lanes[lane];
    }
    if (ready == 0) return;
    ready_lanes[ready] = nullptr, next_lane = ready_lanes;
    pass_turn(&scheduler_stack);
    if (has_faulted) return;

    unsigned waiting = 0;
    for (unsigned lane = 0; lane < count; lane++) waiting += lanes[lane].state == Thread::AT_WARP;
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
    if (!threads[i].stack) make_stack(threads[i]);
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
  switch_stack(&current->stack, scheduler_stack);
  // After a fault no kernel is launched, so this thread never has another turn.
  abort();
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
  // The size is a power of two, and a division would take longer than all the rest.
  if (reinterpret_cast<size_t>(address) & (bytes - 1)) fault("an address in shared memory is not aligned");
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
