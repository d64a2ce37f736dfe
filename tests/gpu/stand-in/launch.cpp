// Runs a kernel's blocks one after another on the CPU. The threads of a kernel with barriers are coroutines.
#include "launch.h"

#include <setjmp.h>
#include <ucontext.h>

#include <map>
#include <string>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace {
auto &kernels() {
  static std::map<std::string, Kernel> all;
  return all;
}

struct Thread {
  jmp_buf place;
  std::vector<char> stack;
  bool is_done;
  // What it has offered in its last two exchanges, so that one barrier is enough for each.
  double offered[2];
  unsigned exchanges;
} threads[1024];

unsigned current;
jmp_buf scheduler;
const Kernel *running;
void **arguments;

void serve() {
  for (;;) {
    running->call(running->function, arguments);
    threads[current].is_done = true;
    __syncthreads();
  }
}

void resume(Thread &thread) {
  if (_setjmp(scheduler)) return;
  if (!thread.stack.empty()) _longjmp(thread.place, 1);
  ucontext_t start;
  thread.stack.resize(64 << 10);
  getcontext(&start);
  start.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

void run_block() {
  unsigned count = blockDim.x * blockDim.y, left = count;
  for (unsigned i = 0; i < count; i++) threads[i].is_done = false, threads[i].exchanges = 0;
  while (left) {
    for (current = 0; current < count; current++) {
      if (threads[current].is_done) continue;
      threadIdx = {current % blockDim.x, current / blockDim.x, 0};
      if (running->has_barriers) resume(threads[current]);
      else running->call(running->function, arguments), threads[current].is_done = true;
      left -= threads[current].is_done;
    }
  }
}

// candle's own dequantisers are in a file of products that only a card can run. These take the same arguments.
template <int BYTES> void dequantise(const uint8_t *blocks, float *out, int count) {
  int block = 8 * blockIdx.x + threadIdx.x;
  if (threadIdx.x >= 8 || block >= count) return;
  const uint8_t *bytes = blocks + size_t(block) * BYTES;
  auto halves = reinterpret_cast<const __half *>(bytes);
  for (int i = 0; i < 32; i++) {
    float code = BYTES == 34 ? int8_t(bytes[2 + i]) : bytes[4 + i % 16] >> (i / 16 * 4) & 15;
    out[32 * block + i] = code * float(halves[0]) + (BYTES == 34 ? 0 : float(halves[1]));
  }
}
bool enlisted = enlist("dequantize_block_q8_0_f32", kernel_of(dequantise<34>, false)) &&
                enlist("dequantize_block_q4_1_f32", kernel_of(dequantise<20>, false));
}  // namespace

void __syncthreads() {
  if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

double exchange(double own, int mask) {
  unsigned turn = threads[current].exchanges++ % 2;
  threads[current].offered[turn] = own;
  __syncthreads();
  return threads[current ^ mask].offered[turn];
}

bool enlist(const char *name, Kernel kernel) { return kernels().emplace(name, kernel).second; }

const Kernel *find_kernel(const char *name) {
  auto found = kernels().find(name);
  return found == kernels().end() ? nullptr : &found->second;
}

void launch(const Kernel *kernel, dim3 grid, dim3 block, void **given) {
  running = kernel, arguments = given, gridDim = grid, blockDim = block;
  for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
}
