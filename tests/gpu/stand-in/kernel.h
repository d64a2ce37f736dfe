// What a CUDA kernel's source needs in order to compile for the CPU, and to be found by its name.
#pragma once

#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "launch.h"

#undef __device__
#undef __forceinline__
#undef __global__
#undef __grid_constant__
#undef __noinline__
#undef __shared__
#define __device__ inline
#define __forceinline__
#define __global__
#define __grid_constant__
#define __noinline__
#define __shared__ static

inline void __syncthreads() { wait_for_block(); }
inline void __syncwarp(unsigned = ~0u) {
  run_as_warp([](void **) {}, nullptr);
}

template <class T>
T __shfl_sync(unsigned, T own, int source) {
  struct Exchange {
    T given, got;
    int source;
  } exchange = {own, own, source};
  run_as_warp(
      [](void **lanes) {
        for (int lane = 0; lane < 32; lane++) {
          auto *own = static_cast<Exchange *>(lanes[lane]);
          own->got = static_cast<Exchange *>(lanes[own->source % 32])->given;
        }
      },
      &exchange);
  return exchange.got;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T own, int distance, int = 32) {
  return __shfl_sync(lanes, own, (threadIdx.y * blockDim.x + threadIdx.x) ^ distance);
}

inline uint32_t __ballot_sync(unsigned, bool is_true) {
  uint32_t own = is_true;
  run_as_warp(
      [](void **lanes) {
        uint32_t all = 0;
        for (int lane = 0; lane < 32; lane++) all |= *static_cast<uint32_t *>(lanes[lane]) << lane;
        for (int lane = 0; lane < 32; lane++) *static_cast<uint32_t *>(lanes[lane]) = all;
      },
      &own);
  return own;
}

template <class T> T atomicAdd(T *sum, T term) { return std::exchange(*sum, T(*sum + term)); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) result |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline float __fdividef(float a, float b) { return a / b; }

using std::isnan;
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double normcdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }
inline float normcdff(float x) { return normcdf(x); }
#define HALF(name, function) \
  template <class T> T name(T x) { return T(function(float(x))); }
HALF(hexp, expf) HALF(hlog, logf) HALF(hsin, sinf) HALF(hcos, cosf) HALF(hsqrt, sqrtf)

// A plain pointer has no size, so it counts as the rest of its allocation. A `Span` counts itself when it is copied.
template <class T>
void inspect_argument(const T &argument) {
  if constexpr (std::is_pointer_v<T>) count_pointer(argument);
  else [[maybe_unused]] T copy = argument;
}

template <class... A, size_t... I>
Kernel describe_kernel(const char *name, void (*function)(A...), std::index_sequence<I...>) {
  auto call = [](void (*function)(), void **arguments) {
    reinterpret_cast<void (*)(A...)>(function)(*static_cast<A *>(arguments[I])...);
  };
  auto inspect = [](void **arguments) { (inspect_argument(*static_cast<A *>(arguments[I])), ...); };
  return {name, reinterpret_cast<void (*)()>(function), call, inspect};
}

template <class... A>
bool register_function(const char *name, void (*function)(A...)) {
  return register_kernel(describe_kernel(name, function, std::index_sequence_for<A...>()));
}

// For candle's kernels.
#define REGISTER(name) static bool registered_##name = register_function(#name, name);
