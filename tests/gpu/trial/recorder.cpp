// Writes a line with the name, start and end of each kernel that a program runs, to the file that KERNEL_TIMES names.
//
// The driver loads this library into any program that has it in CUDA_INJECTION64_PATH. Unlike a profiler that replays
// kernels, it leaves the program near its own speed, so the gaps between kernels show too.
#include <cupti_activity.h>

#include <cstdio>
#include <cstdlib>

namespace {
constexpr size_t BUFFER_BYTES = 16 << 20;
FILE *file;

void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
  *buffer = static_cast<uint8_t *>(aligned_alloc(8, BUFFER_BYTES));
  *bytes = BUFFER_BYTES;
  *most_records = 0;
}

void take_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used_bytes) {
  CUpti_Activity *record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
    // Later versions of the record begin as this one does.
    auto *kernel = reinterpret_cast<CUpti_ActivityKernel9 *>(record);
    fprintf(file, "%s\t%lu\t%lu\n", kernel->name, kernel->start, kernel->end);
  }
  fflush(file);
  free(buffer);
}
}  // namespace

extern "C" int InitializeInjection() {
  file = fopen(getenv("KERNEL_TIMES"), "w");
  cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
