// The card's memory, which is the host's, and the log of what is asked of the card.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "launch.h"

bool is_inspecting, has_stray_span;
thread_local double card_clock;

namespace {
// Bytes after each allocation that nothing may write. They catch candle's kernels, whose accesses are not checked.
constexpr size_t MARGIN = 256;

std::recursive_mutex mutex;
std::map<const char *, size_t> allocations;
size_t used_bytes, peak_bytes;
// The pool keeps what is freed. Only a wait gives back what it has beyond its threshold.
size_t reserved_bytes, release_threshold;
const size_t taken_bytes = 1e6 * atof(getenv("STAND_IN_TAKEN_MB") ?: "0");
// The PTX that the driver would have had to compile.
size_t compiled_bytes;

constexpr double BYTES_A_SECOND = 1e12, OPERATIONS_A_SECOND = 1e14;
// For the tests that run in this process, each on its own thread.
thread_local size_t largest_allocation, largest_download;

// Since the last transfer to the host.
struct {
  std::map<std::string, size_t> kernels;
  size_t launches, uploads, waits, other_bytes, cublas_bytes;
} counts;
bool has_queued_work;

// The bytes from an address to the end of its allocation.
size_t bytes_left(const void *address) {
  std::lock_guard guard(mutex);
  auto *place = static_cast<const char *>(address);
  auto after = allocations.upper_bound(place);
  if (after == allocations.begin()) return 0;
  auto [start, bytes] = *--after;
  return place < start + bytes ? start + bytes - place : 0;
}

int wait() {
  std::lock_guard guard(mutex);
  reserved_bytes = std::max(used_bytes, std::min(reserved_bytes, release_threshold));
  counts.waits += has_queued_work;
  has_queued_work = false;
  return has_faulted ? ILLEGAL_ADDRESS : OK;
}

void log_transfer(size_t bytes) {
  FILE *log = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : nullptr;
  if (!log) return;
  fprintf(log,
          R"({"to_host": %zu, "launches": %zu, "uploads": %zu, "waits": %zu, "other_bytes": %zu, "cublas_bytes": %zu, )"
          R"("peak_bytes": %zu, "compiled_bytes": %zu, "kernels": {)",
          bytes, counts.launches, counts.uploads, counts.waits, counts.other_bytes, counts.cublas_bytes, peak_bytes,
          compiled_bytes);
  const char *separator = "";
  for (auto &[name, count] : counts.kernels)
    fprintf(log, R"(%s"%s": %zu)", separator, name.c_str(), count), separator = ", ";
  fputs("}}\n", log);
  fclose(log);
}
}  // namespace

bool is_allocated(const void *address, size_t bytes) { return bytes <= bytes_left(address); }

void count_span(const void *address, size_t bytes, int passes) {
  has_stray_span |= !is_allocated(address, bytes);
  counts.other_bytes += bytes * passes;
  card_clock += bytes * passes / BYTES_A_SECOND;
}

void count_product(size_t bytes, double operations) {
  counts.cublas_bytes += bytes;
  card_clock += std::max(bytes / BYTES_A_SECOND, operations / OPERATIONS_A_SECOND);
}

void count_compiled(size_t ptx_bytes) { compiled_bytes += ptx_bytes; }

size_t occupied_bytes() { return reserved_bytes + taken_bytes; }

void count_pointer(const void *address) { counts.other_bytes += bytes_left(address); }

void count_launch(const std::string &name) {
  std::lock_guard guard(mutex);
  counts.launches++, counts.kernels[name]++, has_queued_work = true;
}

extern "C" {
int cuStreamSynchronize() { return wait(); }
int cuCtxSynchronize() { return wait(); }

// These two give the largest size since the last call.
size_t stand_in_largest_allocation() { return std::exchange(largest_allocation, 0); }
size_t stand_in_largest_download() { return std::exchange(largest_download, 0); }

enum PoolAttribute { RELEASE_THRESHOLD = 4, RESERVED_MEM_CURRENT = 5, USED_MEM_CURRENT = 7 };

int cuMemPoolSetAttribute(void *, int attribute, const size_t *value) {
  return attribute == RELEASE_THRESHOLD ? (release_threshold = *value, OK) : INVALID_VALUE;
}

int cuMemPoolGetAttribute(void *, int attribute, size_t *value) {
  if (attribute != RESERVED_MEM_CURRENT && attribute != USED_MEM_CURRENT) return INVALID_VALUE;
  return *value = attribute == USED_MEM_CURRENT ? used_bytes : reserved_bytes, OK;
}

int cuMemAllocAsync(char **place, size_t bytes) {
  std::lock_guard guard(mutex);
  if (has_faulted) return ILLEGAL_ADDRESS;
  if (taken_bytes + used_bytes + bytes > card_bytes()) return OUT_OF_MEMORY;
  size_t whole = (bytes + MARGIN + 255) / 256 * 256;
  if (computes) {
    // Every float in new memory is NaN, so that reading it before writing shows.
    *place = static_cast<char *>(memset(aligned_alloc(256, whole), 0xff, whole));
  } else {
    // A dry run hands out addresses with nothing behind them.
    static size_t next_address = size_t(1) << 60;
    *place = reinterpret_cast<char *>(next_address);
    next_address += whole;
  }
  used_bytes += allocations[*place] = bytes;
  peak_bytes = std::max(peak_bytes, used_bytes);
  reserved_bytes = std::max(reserved_bytes, used_bytes);
  largest_allocation = std::max(largest_allocation, bytes);
  return OK;
}

int cuMemFreeAsync(char *place) {
  std::lock_guard guard(mutex);
  auto allocation = allocations.extract(place);
  if (!allocation) return INVALID_VALUE;
  used_bytes -= allocation.mapped();
  if (!computes) return OK;
  for (size_t i = 0; i < MARGIN && !has_faulted; i++) {
    if (place[allocation.mapped() + i] == char(0xff)) continue;
    fprintf(stderr, "stand-in: something wrote past the end of an allocation of %zu bytes\n", allocation.mapped());
    has_faulted = true;
  }
  return free(place), OK;
}

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes) {
  if (!is_allocated(to, bytes)) return INVALID_VALUE;
  count_launch("memset"), count_span(to, bytes, 1);
  if (computes) memset(to, value, bytes);
  return OK;
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes) {
  if (!is_allocated(to, bytes) || !is_allocated(from, bytes)) return INVALID_VALUE;
  count_launch("memcpy"), count_span(to, bytes, 2);
  if (computes) memmove(to, from, bytes);
  return OK;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) {
  if (!is_allocated(to, bytes)) return INVALID_VALUE;
  counts.uploads++;
  if (computes) memcpy(to, from, bytes);
  return OK;
}

// The host reads a module's constants this way, and those have their values even in a dry run.
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) {
  memcpy(to, from, bytes);
  return has_faulted ? ILLEGAL_ADDRESS : OK;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) {
  std::lock_guard guard(mutex);
  if (!is_allocated(from, bytes)) return INVALID_VALUE;
  int status = wait();
  largest_download = std::max(largest_download, bytes);
  log_transfer(bytes);
  counts = {};
  computes ? memcpy(to, from, bytes) : memset(to, 0, bytes);
  return status;
}
}
