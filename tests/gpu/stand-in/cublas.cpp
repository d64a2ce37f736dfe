// cuBLAS's matrix product. Its sums are in f32, but unless that is forbidden, it splits a long one and rounds each part
// to the result's type, as cuBLAS may.
#include <vector>

#include "launch.h"

namespace {
enum { F32 = 0, F16 = 2, BF16 = 14 };
enum { CUBLAS_NOT_INITIALIZED = 1, CUBLAS_INVALID_VALUE = 7, CUBLAS_EXECUTION_FAILED = 13, CUBLAS_NOT_SUPPORTED = 15 };

constexpr int DISALLOW_REDUCED_PRECISION_REDUCTION = 16;
constexpr size_t SPLIT_DEPTH = 256;

struct Handle {
  int math_mode;
};

float load(const void *values, int type, size_t at) {
  if (type == F32) return static_cast<const float *>(values)[at];
  return type == F16 ? to_float(static_cast<const __half *>(values)[at])
                     : to_float(static_cast<const __nv_bfloat16 *>(values)[at]);
}

void store(void *values, int type, size_t at, float value) {
  if (type == F32)
    static_cast<float *>(values)[at] = value;
  else if (type == F16)
    static_cast<__half *>(values)[at] = value;
  else
    static_cast<__nv_bfloat16 *>(values)[at] = value;
}

float rounded(float value, int type) {
  float room;
  store(&room, type, 0, value);
  return load(&room, type, 0);
}
}  // namespace

extern "C" {
int cublasCreate_v2(Handle **handle) {
  if (!is_driver_new_enough()) return CUBLAS_NOT_INITIALIZED;
  *handle = new Handle{};
  return OK;
}

int cublasDestroy_v2(Handle *handle) { return delete handle, has_faulted; }
int cublasSetMathMode(Handle *handle, int mode) { return handle->math_mode = mode, OK; }

// C = alpha · op(A)·op(B) + beta · C, in column-major order. With a beta of 0, C is not read.
int cublasGemmStridedBatchedEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k,
                               const float *alpha, const void *a, int type, int lda, long long stride_a, const void *b,
                               int type_b, int ldb, long long stride_b, const float *beta, void *c, int type_c, int ldc,
                               long long stride_c, int batches) {
  if (has_faulted) return CUBLAS_EXECUTION_FAILED;
  if (type_b != type || type_c != type) return CUBLAS_NOT_SUPPORTED;
  auto fits = [&](const void *matrix, int rows, int columns, int leading, long long stride, bool is_transposed) {
    if (is_transposed) std::swap(rows, columns);
    size_t elements = rows && columns ? (batches - 1) * stride + size_t(columns - 1) * leading + rows : 0;
    return leading >= std::max(1, rows) && is_allocated(matrix, elements * (type == F32 ? 4 : 2));
  };
  if (!fits(a, m, k, lda, stride_a, transpose_a) || !fits(b, k, n, ldb, stride_b, transpose_b) ||
      !fits(c, m, n, ldc, stride_c, false)) {
    return CUBLAS_INVALID_VALUE;
  }
  // The fast kernels need whole vectors along each matrix's contiguous side.
  bool is_aligned = ((transpose_a ? k : m) | (transpose_b ? n : k) | m | lda | ldb | ldc) % 8 == 0;
  double operations = 2.0 * batches * m * n * k;
  count_launch(is_aligned || operations < 1e9 ? "cublas" : "cublas_unaligned");
  count_product(batches * (size_t(m) * k + size_t(k) * n + size_t(m) * n * (*beta ? 2 : 1)) * (type == F32 ? 4 : 2),
                operations);
  bool splits = type != F32 && !(handle->math_mode & DISALLOW_REDUCED_PRECISION_REDUCTION);
  for (int batch = 0; computes && batch < batches; batch++) {
    // A is taken a few rows at a time, so that they stay in the cache.
    constexpr size_t ROWS = 64;
    std::vector<float> left(ROWS * k), right(size_t(n) * k);
    for (size_t j = 0; j < size_t(n); j++)
      for (size_t l = 0; l < size_t(k); l++)
        right[j * k + l] = load(b, type, batch * stride_b + (transpose_b ? l * ldb + j : j * ldb + l));
    for (size_t first = 0; first < size_t(m); first += ROWS) {
      size_t rows = std::min(ROWS, m - first);
      for (size_t l = 0; l < size_t(k); l++)
        for (size_t i = first; i < first + rows; i++)
          left[l * ROWS + i - first] = load(a, type, batch * stride_a + (transpose_a ? i * lda + l : l * lda + i));
      for (size_t j = 0; j < size_t(n); j++) {
        float sums[ROWS] = {};
        for (size_t l = 0; l < size_t(k); l++) {
          for (size_t i = 0; i < ROWS; i++) sums[i] += left[l * ROWS + i] * right[j * k + l];
          if (!splits || (l + 1) % SPLIT_DEPTH) continue;
          for (size_t i = 0; i < ROWS; i++) sums[i] = rounded(sums[i], type);
        }
        for (size_t i = 0; i < rows; i++) {
          size_t at = batch * stride_c + j * ldc + first + i;
          store(c, type, at, *alpha * sums[i] + (*beta ? *beta * load(c, type, at) : 0));
        }
      }
    }
  }
  return OK;
}

int cublasGemmEx(Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, const float *alpha,
                 const void *a, int type_a, int lda, const void *b, int type_b, int ldb, const float *beta, void *c,
                 int type_c, int ldc) {
  return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, type_a, lda, 0, b, type_b, ldb,
                                    0, beta, c, type_c, ldc, 0, 1);
}
}
