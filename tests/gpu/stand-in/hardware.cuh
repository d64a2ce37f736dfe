// The CPU's imitation of the kernels' hardware.cuh, which documents each item. The instructions follow the PTX manual.
//
// It is stricter than a card. Every access through a `Span` is checked against the tensor's own bounds, and an
// asynchronous copy leaves NaN at its destination until its thread waits for it.
#pragma once

#include "kernel.h"

// The second macro gets the symbols after their own macros have been expanded.
#define EXPORT_KERNEL(...) REGISTER_KERNEL(__VA_ARGS__)
#define REGISTER_KERNEL(symbol, geometry_symbol, geometry, ...)                                                    \
  static void symbol(__VA_ARGS__);                                                                                 \
  static const Geometry geometry_symbol = geometry;                                                                \
  static bool registered_##symbol =                                                                                \
      register_function(#symbol, symbol) && register_global(#geometry_symbol, &geometry_symbol, sizeof(Geometry)); \
  static void symbol(__VA_ARGS__)

template <class T, int PASSES>
struct Span {
  T *data;
  size_t size;

  // Copying a launch's arguments visits every span in them, however deep, which is how the driver finds them.
  Span(const Span &other) : data(other.data), size(other.size) {
    if (is_inspecting && data) count_span(data, size * sizeof(T), PASSES);
  }

  T *at(size_t index, int count) const {
    if (!data || index > size || size_t(count) > size - index) {
      fault("it uses %d elements from %zd on, of a tensor of %zu", count, index, data ? size : 0);
    }
    return data + index;
  }

  Span from(size_t index) const {
    Span rest = *this;
    rest.data += index;
    rest.size -= min(index, size);
    return rest;
  }

  Span from_row(uint32_t row, uint32_t stride) const { return from(size_t(row) * stride); }
};

template <class T>
T load_constant(const T *address) {
  return *address;
}

template <class Layout>
Layout &shared_memory() {
  return *static_cast<Layout *>(dynamic_shared(sizeof(Layout)));
}

inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

template <int BYTES, class T>
void copy_async(void *to, const Span<const T, 1> &from, bool exist = true) {
  static const char zeros[BYTES] = {};
  check_shared(to, BYTES);
  if (reinterpret_cast<size_t>(from.data) % BYTES) fault("the source of an asynchronous copy is not aligned");
  start_copy(to, exist ? static_cast<const void *>(from.at(0, BYTES / sizeof(T))) : zeros, BYTES);
}

inline void group_copies() { close_copy_group(); }

template <int PENDING>
void wait_for_copies() {
  finish_copies(PENDING);
}

template <bool TRANSPOSED>
void load_matrices(uint32_t (&pairs)[4], const void *row) {
  check_shared(row, 16);
  struct Lane {
    const uint16_t *row;
    uint32_t *pairs;
  } own = {static_cast<const uint16_t *>(row), pairs};
  run_as_warp(
      [](void **lanes) {
        auto lane = [&](int index) { return static_cast<Lane *>(lanes[index]); };
        for (int matrix = 0; matrix < 4; matrix++) {
          auto element = [&](int row, int column) -> uint32_t {
            return TRANSPOSED ? lane(8 * matrix + column)->row[row] : lane(8 * matrix + row)->row[column];
          };
          for (int index = 0; index < 32; index++) {
            lane(index)->pairs[matrix] = element(index / 4, index % 4 * 2) | element(index / 4, index % 4 * 2 + 1)
                                                                                 << 16;
          }
        }
      },
      &own);
}

// What one lane gives to a tensor-core product.
template <class Half>
struct ProductLane {
  Half a[8], b[4];
  float *c;
};

// The manual numbers a lane's 16-bit values a0 to a7 and b0 to b3, low half first. With groupID = lane / 4 and
// threadID_in_group = lane % 4, it gives each one's row and column as computed here. This is the stand-in's own
// arithmetic, which the sanitizer would keep from being vectorised.
template <class Half>
__attribute__((no_sanitize("undefined"))) void multiply_as_warp(void **lanes) {
  typedef float Row __attribute__((vector_size(8 * sizeof(float))));
  float left[16][16];
  Row right[16], sums[16] = {};
  for (int lane = 0; lane < 32; lane++) {
    auto &own = *static_cast<ProductLane<Half> *>(lanes[lane]);
    int group = lane >> 2, thread = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      left[row][thread * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = to_float(own.a[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) right[thread * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = to_float(own.b[i]);
  }

  for (int row = 0; row < 16; row++) {
#pragma GCC unroll 16
    for (int k = 0; k < 16; k++) sums[row] += left[row][k] * right[k];
  }

  for (int lane = 0; lane < 32; lane++) {
    float *c = static_cast<ProductLane<Half> *>(lanes[lane])->c;
    int group = lane >> 2, thread = lane % 4;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) c[i] += sums[i < 2 ? group : group + 8][thread * 2 + (i & 1)];
  }
}

template <class Half>
void tensor_core_mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  ProductLane<Half> own;
  uint32_t b[2] = {b0, b1};
  memcpy(own.a, a, sizeof own.a), memcpy(own.b, b, sizeof own.b), own.c = c;
  run_as_warp(multiply_as_warp<Half>, &own);
}
