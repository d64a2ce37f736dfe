// What a CUDA kernel's source needs in order to compile for the CPU, and to be found by name.
#pragma once

#define __device__ inline
#define __host__
#define __global__
#define __forceinline__
#define __shared__ static

#include <cassert>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

#pragma push_macro("__device__")
#undef __device__
#define __device__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#undef __device__
#pragma pop_macro("__device__")
#undef __forceinline__
#define __forceinline__
#undef __shared__
#define __shared__ static

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

// Lets each other thread of the block run up to its next barrier.
void __syncthreads();
// Gives what the thread at `lane ^ mask` gave.
double exchange(double own, int mask);

template <class T> T __shfl_xor_sync(unsigned, T own, int mask, int = 32) { return T(exchange(double(own), mask)); }
template <class T> T atomicAdd(T *sum, T term) { return std::exchange(*sum, T(*sum + term)); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

using std::isnan;
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double normcdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }
inline float normcdff(float x) { return normcdf(x); }
#define HALF(name, function) \
  template <class T> T name(T x) { return T(function(float(x))); }
HALF(hexp, expf) HALF(hlog, logf) HALF(hsin, sinf) HALF(hcos, cosf) HALF(hsqrt, sqrtf)

struct Kernel {
  void (*function)();
  // Calls it with the arguments as cuLaunchKernel has them.
  void (*call)(void (*)(), void **);
  bool has_barriers;
};

bool enlist(const char *name, Kernel);

template <class... A, size_t... I> void unpack(void (*kernel)(A...), void **arguments, std::index_sequence<I...>) {
  kernel(*static_cast<A *>(arguments[I])...);
}

template <class... A> Kernel kernel_of(void (*kernel)(A...), bool has_barriers) {
  auto call = [](void (*kernel)(), void **arguments) {
    unpack(reinterpret_cast<void (*)(A...)>(kernel), arguments, std::index_sequence_for<A...>());
  };
  return {reinterpret_cast<void (*)()>(kernel), call, has_barriers};
}

#define KERNEL(name, has_barriers) static bool enlisted_##name = enlist(#name, kernel_of(name, has_barriers));
