// What the parts of the stand-in share: kernels and modules, the running thread, and the card's memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

inline const bool computes = !getenv("STAND_IN_DRY");

struct Kernel {
  const char *name;
  void (*function)();
  // Calls `function` with the arguments as cuLaunchKernel has them.
  void (*call)(void (*function)(), void **arguments);
  // Checks and counts the memory that those arguments point to.
  void (*inspect)(void **arguments);
  // The dynamic shared memory that it may be launched with.
  size_t most_shared = 48 << 10;
};

// The toolkit's own conversions are slow on a CPU.
__attribute__((always_inline)) inline float to_float(const __nv_bfloat16 &x) {
  return __builtin_bit_cast(float, uint32_t(__builtin_bit_cast(uint16_t, x)) << 16);
}
__attribute__((always_inline)) inline float to_float(const __half &x) { return __builtin_bit_cast(_Float16, x); }

// modules.cpp: what is registered belongs to the module that is being loaded.
bool register_kernel(Kernel);
bool register_global(const char *name, const void *address, size_t bytes);

// launch.cpp
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
void launch(const Kernel &, dim3 grid, dim3 block, size_t shared_bytes, void **arguments);
// Whether a kernel has faulted. As on a card, nothing works after that.
extern bool has_faulted;
// Reports what the running kernel did wrong, and ends it.
[[noreturn]] void fault(const char *format, ...);
void wait_for_block();
// Waits for the warp's 32 lanes, then calls `action` once with what each of them gave.
void run_as_warp(void (*action)(void **lanes), void *own);
void *dynamic_shared(size_t bytes);
// Faults unless the bytes are in dynamic shared memory, and aligned to their number.
void check_shared(const void *address, size_t bytes);
void start_copy(void *to, const void *from, size_t bytes);
void close_copy_group();
// Carries out the copies in all closed groups but the latest few.
void finish_copies(unsigned pending_groups);

// memory.cpp
extern bool is_inspecting, has_stray_span;
// What the card counts as used: the pool, with what it keeps, and what other processes have taken.
size_t occupied_bytes();
bool is_allocated(const void *address, size_t bytes);
void count_span(const void *address, size_t bytes, int passes);
void count_pointer(const void *address);
void count_launch(const std::string &name);
void count_product(size_t bytes, double operations);
void count_compiled(size_t ptx_bytes);
// The card's clock in seconds, which only the work that this thread has asked for moves on.
extern thread_local double card_clock;

// cards.cpp: the card of the current context.
// Its place among the installed cards, or −1 if there is no context.
int card_index();
size_t card_bytes();
int card_capability();
size_t card_shared_bytes();
// Whether the driver supports the toolkit that the stand-in is built with.
bool is_driver_new_enough();

enum Status {
  OK = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  UNSUPPORTED_PTX_VERSION = 222,
  FILE_NOT_FOUND = 301,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
};
