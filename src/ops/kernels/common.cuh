// What all the kernels share: the element type, how a kernel is declared, vector loads and stores, and warp sums.
#pragma once

#include <hardware.cuh>

#include <type_traits>

using bf16 = __nv_bfloat16;
using f16 = __half;
using f32 = float;

// How a kernel is launched. The host reads this from the module, so tile sizes can be tuned with nvcc alone.
struct Geometry {
  unsigned threads;
  unsigned shared_bytes;
  // How much of the work one block takes. "The work" in a kernel's comment is the problem's size along x, y and z, such
  // as tokens and columns. The host divides that by the tile, rounding up, to get the grid.
  unsigned tile_x = 1, tile_y = 1, tile_z = 1;
  // How many blocks must fit on a multiprocessor, which bounds their registers. At 0 ptxas chooses, and may spill.
  unsigned blocks = 0;
};

#define JOIN(name, type) loradeck_##name##_##type
#define SYMBOL(name, type) JOIN(name, type)
// Begins the definition of the kernel `loradeck_NAME_TYPE`, given a constant `Geometry` and the parameters.
#define KERNEL(name, geometry, ...) \
  EXPORT_KERNEL(SYMBOL(name, ELEMENT), SYMBOL(name##_geometry, ELEMENT), geometry, __VA_ARGS__)

#define INLINE static __device__ __forceinline__

template <class T>
using In = Span<const T, 1>;
template <class T>
using Out = Span<T, 1>;
template <class T>
using InOut = Span<T, 2>;

using Element = ELEMENT;
constexpr bool IS_F32 = std::is_same_v<Element, float>;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;

// Most kernels give each thread this many neighbouring elements, which are 16 bytes in a 16-bit type.
constexpr int VECTOR = 8;
// For a kernel whose work in x is elements, with one vector for each thread.
constexpr Geometry ELEMENTWISE = {256, 0, 256 * VECTOR};
// For a kernel whose work is rows in x and their columns in y, with one vector for each thread.
constexpr Geometry ROWWISE = {128, 0, 1, 128 * VECTOR};

// For a kernel whose work is rows, with one warp for each.
constexpr Geometry WARPWISE = {4 * WARP, 0, 4};

INLINE int warp_index() { return threadIdx.x / WARP; }
INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int divide_up(int count, int step) { return (count + step - 1) / step; }

INLINE size_t warpwise_row() { return size_t(blockIdx.x) * WARPWISE.tile_x + threadIdx.x / WARP; }
INLINE size_t elementwise_index() { return (size_t(blockIdx.x) * ELEMENTWISE.threads + threadIdx.x) * VECTOR; }
INLINE int rowwise_column() { return (blockIdx.y * ROWWISE.threads + threadIdx.x) * VECTOR; }

// How many elements of the vector at `index` lie within `size`.
INLINE int elements_left(size_t index, size_t size) {
  return index >= size ? 0 : size - index < VECTOR ? int(size - index) : VECTOR;
}

// Two neighbouring elements in registers. In a 16-bit type they share one, with the first in its low half.
template <class T>
using PairOf = std::conditional_t<sizeof(T) == 2, uint32_t, float2>;
using Pair = PairOf<Element>;

template <class T>
INLINE PairOf<T> pack(float first, float second) {
  if constexpr (std::is_same_v<T, bf16>) {
    __nv_bfloat162_raw raw = __floats2bfloat162_rn(first, second);
    return raw.x | uint32_t(raw.y) << 16;
  } else if constexpr (std::is_same_v<T, f16>) {
    __half2_raw raw = __floats2half2_rn(first, second);
    return raw.x | uint32_t(raw.y) << 16;
  } else {
    return {first, second};
  }
}

template <class T>
INLINE float2 unpack(PairOf<T> pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else if constexpr (std::is_same_v<T, f16>) {
    return {__half2float(__half_raw{uint16_t(pair)}), __half2float(__half_raw{uint16_t(pair >> 16)})};
  } else {
    return pair;
  }
}

// N neighbouring elements as they are stored, which one instruction loads or stores, or two for eight in f32.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  PairOf<T> pairs[N / 2];
};

// N values to compute with.
template <int N>
struct Floats {
  float values[N];

  __device__ float &operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};
using Vector = Floats<VECTOR>;

template <class T, int N>
INLINE Packed<T, N> pack(const Floats<N> &floats) {
  Packed<T, N> packed;
#pragma unroll
  for (int i = 0; i < N / 2; i++) packed.pairs[i] = pack<T>(floats[2 * i], floats[2 * i + 1]);
  return packed;
}

template <class T, int N>
INLINE Floats<N> unpack(const Packed<T, N> &packed) {
  Floats<N> floats;
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    float2 pair = unpack<T>(packed.pairs[i]);
    floats[2 * i] = pair.x, floats[2 * i + 1] = pair.y;
  }
  return floats;
}

// Whether every vector of N elements is whole and aligned, in these tensors' rows of `width` elements.
template <int N = VECTOR, class... Spans>
INLINE bool are_aligned(size_t width, const Spans &...spans) {
  auto is_aligned = [](auto *data) {
    return reinterpret_cast<size_t>(data) % (N * sizeof(*data) < 16 ? N * sizeof(*data) : 16) == 0;
  };
  return width % N == 0 && (is_aligned(spans.data) && ...);
}

// A value that the compiler knows.
template <auto VALUE>
struct Known {
  __device__ constexpr operator decltype(VALUE)() const { return VALUE; }
};

// Calls `body(is_aligned)`, of which there is a compiled form for each answer. With no branch around them, a thread's
// loads are issued together, and wait for the memory once.
template <class Body>
INLINE void with_alignment(bool is_aligned, Body body) {
  if (is_aligned) {
    body(Known<true>());
  } else {
    body(Known<false>());
  }
}

// Loads N neighbouring elements from `index` on. Only the first `count` exist, and the rest are zero. `count` may be
// any number, but if the vector `is_aligned`, all of it exists or none.
template <int N = VECTOR, class Stored, int PASSES, class T = std::remove_const_t<Stored>>
INLINE Packed<T, N> load_packed(bool is_aligned, const Span<Stored, PASSES> &span, size_t index, int count) {
  if (is_aligned) {
    if (count <= 0) return {};
    auto *address = reinterpret_cast<const Packed<T, N> *>(span.at(index, N));
    return std::is_const_v<Stored> ? load_constant(address) : *address;
  }
  Floats<N> floats;
#pragma unroll
  for (int i = 0; i < N; i++) floats[i] = i < count ? float(*span.at(index + i, 1)) : 0.0f;
  return pack<T>(floats);
}

// Loads as `load_packed` does, and converts to f32.
template <int N = VECTOR, class Stored, int PASSES>
INLINE Floats<N> load(bool is_aligned, const Span<Stored, PASSES> &span, size_t index, int count) {
  return unpack(load_packed<N>(is_aligned, span, index, count));
}

// Stores the first `count` of N elements from `index` on. `is_aligned` and `count` are as for `load_packed`.
template <int N, class T, int PASSES>
INLINE void store(bool is_aligned, const Span<T, PASSES> &span, size_t index, int count, const Packed<T, N> &packed) {
  if (is_aligned) {
    if (count > 0) *reinterpret_cast<Packed<T, N> *>(span.at(index, N)) = packed;
    return;
  }
  Floats<N> floats = unpack(packed);
#pragma unroll
  for (int i = 0; i < N; i++) {
    if (i < count) *span.at(index + i, 1) = T(floats[i]);
  }
}

template <int N, class T, int PASSES>
INLINE void store(bool is_aligned, const Span<T, PASSES> &span, size_t index, int count, const Floats<N> &floats) {
  store(is_aligned, span, index, count, pack<T>(floats));
}

template <int N>
INLINE float dot(const Floats<N> &a, const Floats<N> &b) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < N; i++) sum += a[i] * b[i];
  return sum;
}

INLINE Vector add(Vector a, const Vector &b) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) a[i] += b[i];
  return a;
}

// The value that another lane has. The whole warp must call it.
template <class T>
INLINE T from_lane(int lane, T value) {
  return __shfl_sync(ALL_LANES, value, lane);
}

// Each lane gets the sum over its aligned group of `LANES` lanes. The whole warp must call it.
template <int LANES = WARP, class T>
INLINE T lane_sum(T value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Each lane gets the maximum over its aligned group of `LANES` lanes. The whole warp must call it.
template <int LANES = WARP>
INLINE float lane_max(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Each thread gets the block's maximum or its sum, by way of `of_warps` in shared memory. The whole block must call it.
template <bool IS_MAX, int WARPS>
INLINE float block_reduce(float value, float (&of_warps)[WARPS]) {
  value = IS_MAX ? lane_max(value) : lane_sum(value);
  __syncthreads();
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < WARPS; warp++) value = IS_MAX ? fmaxf(value, of_warps[warp]) : value + of_warps[warp];
  return value;
}
