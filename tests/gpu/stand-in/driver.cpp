// The calls that loradeck makes of the CUDA driver, cuBLAS, cuRAND and NVML, for one card in the host's memory.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "launch.h"

namespace {
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500 };
enum { F32 = 0, F16 = 2, BF16 = 14 };

const bool computes = !getenv("STAND_IN_DRY");
const size_t capacity = 1e6 * atof(getenv("STAND_IN_MB") ?: "80000");
std::mutex turn;
std::unordered_map<char *, size_t> sizes;
size_t used, peak, launches, uploads;

float load(const void *values, int type, size_t at) {
  if (type == F32) return static_cast<const float *>(values)[at];
  return type == F16 ? float(static_cast<const __half *>(values)[at]) : float(static_cast<const __nv_bfloat16 *>(values)[at]);
}

void store(void *values, int type, size_t at, float value) {
  if (type == F32) static_cast<float *>(values)[at] = value;
  else if (type == F16) static_cast<__half *>(values)[at] = value;
  else static_cast<__nv_bfloat16 *>(values)[at] = value;
}

int copy(void *to, const void *from, size_t bytes) {
  if (computes) memmove(to, from, bytes);
  return OK;
}
}  // namespace

#define SUCCEEDS(name) int name() { return OK; }
#define UNUSED(name) int name() { return NOT_FOUND; }
#define GIVES_HANDLE(name) int name(void **handle) { return *handle = &turn, OK; }

extern "C" {
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlShutdown)
SUCCEEDS(curandDestroyGenerator) SUCCEEDS(curandSetPseudoRandomGeneratorSeed) SUCCEEDS(curandSetStream)
GIVES_HANDLE(cuCtxGetCurrent) GIVES_HANDLE(cuDevicePrimaryCtxRetain) GIVES_HANDLE(cuDeviceGetMemPool)
GIVES_HANDLE(cuEventCreate) GIVES_HANDLE(cuModuleLoadData) GIVES_HANDLE(cuStreamCreate)
GIVES_HANDLE(cublasCreate_v2) GIVES_HANDLE(curandCreateGenerator)
UNUSED(cuCtxDestroy_v2) UNUSED(cuMemAlloc_v2) UNUSED(cuMemFree_v2) UNUSED(cuMemcpyPeerAsync) UNUSED(cuModuleLoad)

int cuDeviceGet(int *device, int ordinal) { return *device = 0, ordinal ? INVALID_VALUE : OK; }
int cuStreamIsCapturing(void *, int *status) { return *status = 0, OK; }
int cuDeviceGetAttribute(int *value) { return *value = 1, OK; }
int cuGetErrorString(int, const char **text) { return *text = "says the stand-in", OK; }
int cuModuleGetFunction(const Kernel **kernel, void *, const char *name) { return (*kernel = find_kernel(name)) ? OK : NOT_FOUND; }

int cuMemAllocAsync(char **place, size_t bytes) {
  std::lock_guard guard(turn);
  if (used + bytes > capacity) return OUT_OF_MEMORY;
  // Every float in new memory is NaN, so that reading it before writing shows.
  *place = static_cast<char *>(computes ? memset(malloc(bytes), 0xff, bytes) : malloc(1));
  peak = max(peak, used += sizes[*place] = bytes);
  return OK;
}

int cuMemFreeAsync(char *place) {
  std::lock_guard guard(turn);
  used -= sizes.extract(place).mapped();
  return free(place), OK;
}

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes) { return launches++, computes && memset(to, value, bytes), OK; }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes) { return launches++, copy(to, from, bytes); }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { return uploads++, copy(to, from, bytes); }

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) {
  if (FILE *log = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : nullptr) {
    fprintf(log, "%zu launches, %zu uploads, then %zu bytes to the host; peak %zu MB\n", launches, uploads, bytes, peak / 1000000);
    fclose(log);
  }
  launches = uploads = 0;
  return memset(to, 0, bytes), copy(to, from, bytes);
}

int cuLaunchKernel(const Kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned, void *, void **arguments) {
  if (!gx || !gy || gz != 1 || !bx || !by || bz != 1 || bx * by > 1024) return INVALID_VALUE;
  if (launches++, computes) launch(kernel, {gx, gy}, {bx, by}, arguments);
  return OK;
}

// C = alpha · op(A)·op(B), in column-major order. candle's beta is always 0.
int cublasGemmStridedBatchedEx(void *, int turn_a, int turn_b, int m, int n, int k, const float *alpha, const void *a,
                               int type, int lda, long long stride_a, const void *b, int, int ldb, long long stride_b,
                               const float *beta, void *c, int, int ldc, long long stride_c, int batches) {
  if (*beta || lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m) return 7;  // CUBLAS_STATUS_INVALID_VALUE
  launches++;
  for (int batch = 0; computes && batch < batches; batch++) {
    std::vector<float> left(size_t(m) * k), sums(m);
    for (size_t l = 0; l < size_t(k); l++)
      for (size_t i = 0; i < size_t(m); i++) left[l * m + i] = load(a, type, batch * stride_a + (turn_a ? i * lda + l : l * lda + i));
    for (size_t j = 0; j < size_t(n); j++) {
      sums.assign(m, 0);
      for (size_t l = 0; l < size_t(k); l++) {
        float right = load(b, type, batch * stride_b + (turn_b ? l * ldb + j : j * ldb + l));
        for (int i = 0; i < m; i++) sums[i] += left[l * m + i] * right;
      }
      for (int i = 0; i < m; i++) store(c, type, batch * stride_c + j * ldc + i, *alpha * sums[i]);
    }
  }
  return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return *card = &turn, index ? 2 : OK; }
int nvmlDeviceGetName(void *, char *name) { return strcpy(name, "Stand-in"), OK; }
int nvmlSystemGetDriverVersion(char *version) { return strcpy(version, "0"), OK; }
int nvmlDeviceGetCudaComputeCapability(void *, int *major, int *minor) { return *major = 9, *minor = 0, OK; }
int nvmlDeviceGetUtilizationRates(void *, unsigned *rates) { return rates[0] = rates[1] = 50, OK; }

// After a version: total, reserved, free, used.
int nvmlDeviceGetMemoryInfo_v2(void *, size_t *memory) {
  return memory[1] = capacity, memory[2] = 0, memory[3] = capacity - used, memory[4] = used, OK;
}
}
