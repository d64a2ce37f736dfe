// All that the kernels use of a GPU beyond plain CUDA C++: pointers to its memory, and a few PTX instructions.
//
// The tests run the kernels on a CPU by putting another file of this name on the include path. That one checks every
// access and imitates these instructions, so nothing else may hold inline PTX, and this file holds no logic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

// Declares a kernel, and beside it the constant `Geometry` that the host reads in order to launch it.
#define EXPORT_KERNEL(symbol, geometry_symbol, geometry, ...) \
  extern "C" {                                                \
  __device__ Geometry geometry_symbol = geometry;             \
  }                                                           \
  extern "C" __global__ void __launch_bounds__(geometry.threads, geometry.blocks) symbol(__VA_ARGS__)

// A tensor's elements in global memory. `data` is null for an optional argument that is absent. `PASSES` is how often
// the kernel moves them: once to read or to write, and twice to update.
template <class T, int PASSES>
struct Span {
  T *data;
  size_t size;

  // The address of `count` elements from `index` on.
  __device__ T *at(size_t index, int count) const { return data + index; }
  // The elements from `index` on. If there are none, it is a fault only to use them.
  __device__ Span from(size_t index) const { return {data + index, size - index}; }

  // The same from a row of a matrix on. It is one instruction, of which the compiler would make four.
  __device__ Span from_row(uint32_t row, uint32_t stride) const {
    T *address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride * uint32_t(sizeof(T))), "l"(data));
    return {address, size - size_t(row) * stride};
  }
};

// Loads a value that nothing writes during the kernel, so that the load need not wait for the stores before it.
template <class T>
__device__ T load_constant(const T *address) {
  using Word = std::conditional_t<alignof(T) == 16, uint4, std::conditional_t<alignof(T) == 8, uint2, uint32_t>>;
  union {
    T value;
    Word words[sizeof(T) / sizeof(Word)];
  } loaded;
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(Word); i++)
    loaded.words[i] = __ldg(reinterpret_cast<const Word *>(address) + i);
  return loaded.value;
}

// The block's dynamic shared memory, whose size the kernel's geometry gives.
template <class Layout>
__device__ Layout &shared_memory() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return *reinterpret_cast<Layout *>(shared_bytes);
}

// 2ˣ, to within two units in the last place.
inline __device__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Starts to copy the first 4 or 16 bytes of a span to shared memory, or zeros unless they `exist`. Both are aligned.
template <int BYTES, class T>
__device__ void copy_async(void *to, const Span<const T, 1> &from, bool exist = true) {
  uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  size_t source = __cvta_generic_to_global(from.data);
  if constexpr (BYTES == 16) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
                 :
                 : "r"(address), "l"(source), "r"(uint32_t(exist))
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }"
                 :
                 : "r"(address), "l"(source), "r"(uint32_t(exist))
                 : "memory");
  }
}

// Makes a group of the copies that this thread has started since its last group. It may be empty.
inline __device__ void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `PENDING` groups. Other threads see the copies only after a barrier.
template <int PENDING>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The warp loads four 8 × 8 matrices of 16-bit values from shared memory. Lane l gives the address of row l % 8 of
// matrix l / 8. Of each matrix, it gets elements 2(l % 4) and 2(l % 4) + 1 of row l / 4, or of that column if
// `TRANSPOSED`.
template <bool TRANSPOSED>
__device__ void load_matrices(uint32_t (&pairs)[4], const void *row) {
  uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

// The warp computes C[16, 8] += A[16, 16] · B[16, 8] on the tensor cores. mma.cuh describes the fragments.
template <class Half>
__device__ void tensor_core_mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

#define TENSOR_CORE_MMA(Half, type)                                                                             \
  template <>                                                                                                   \
  inline __device__ void tensor_core_mma<Half>(float(&c)[4], const uint32_t(&a)[4], uint32_t b0, uint32_t b1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                         \
                 ".f32 "                                                                                        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                               \
  }
TENSOR_CORE_MMA(__nv_bfloat16, "bf16")
TENSOR_CORE_MMA(__half, "f16")
