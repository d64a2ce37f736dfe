// The cards, as CUDA and NVML describe them, and the calls that have nothing to do on a CPU.
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "launch.h"

namespace {
struct Card {
  int index, capability;
  size_t bytes;

  // The 16 bytes of its UUID are all this one.
  unsigned char uuid_byte() const { return 0xa0 + index; }

  std::string uuid() const {
    char pair[3];
    snprintf(pair, sizeof pair, "%02x", uuid_byte());
    std::string text = "GPU";
    for (int i = 0; i < 16; i++) text += (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "") + std::string(pair);
    return text;
  }
};

std::vector<std::string> split(const char *list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; getline(stream, item, ',');) items.push_back(item);
  return items;
}

const std::vector<Card> installed = [] {
  std::vector<Card> cards;
  for (auto &item : split(getenv("STAND_IN_CARDS") ?: "9.0")) {
    int major = 0, minor = 0;
    double megabytes = atof(getenv("STAND_IN_MB") ?: "80000");
    sscanf(item.c_str(), "%d.%d:%lf", &major, &minor, &megabytes);
    cards.push_back({int(cards.size()), 10 * major + minor, size_t(1e6 * megabytes)});
  }
  return cards;
}();

// A card is named by its index or by the start of its UUID, and the list ends at the first name that fits none.
const std::vector<Card> visible = [] {
  if (!getenv("CUDA_VISIBLE_DEVICES")) return installed;
  std::vector<Card> cards;
  for (auto &name : split(getenv("CUDA_VISIBLE_DEVICES"))) {
    size_t before = cards.size();
    for (auto &card : installed) {
      if (name == std::to_string(card.index) || (name.size() > 4 && card.uuid().rfind(name, 0) == 0)) cards.push_back(card);
    }
    if (cards.size() == before) break;
  }
  return cards;
}();

// A context is its card.
thread_local const Card *current;
const int driver_version = atoi(getenv("STAND_IN_CUDA") ?: "0") ?: CUDART_VERSION;
const bool nvml_answers = !getenv("STAND_IN_NO_NVML");
enum { NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6 };
}  // namespace

bool is_driver_new_enough() { return driver_version >= CUDART_VERSION; }
int card_index() { return current ? current->index : -1; }
size_t card_bytes() { return current ? current->bytes : 0; }
int card_capability() { return current ? current->capability : 0; }

size_t card_shared_bytes() {
  int capability = card_capability();
  return (capability == 90 || capability == 100 ? 227 : capability == 80 ? 163 : capability > 80 ? 99 : 64) << 10;
}

#define SUCCEEDS(name) int name() { return OK; }
#define UNUSED(name) int name() { return NOT_FOUND; }
#define GIVES_HANDLE(name) int name(const void **handle) { return *handle = &installed, OK; }

extern "C" {
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cublasSetStream_v2) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlShutdown)
SUCCEEDS(curandSetPseudoRandomGeneratorSeed) SUCCEEDS(curandSetStream)
GIVES_HANDLE(cuDeviceGetMemPool) GIVES_HANDLE(cuStreamCreate)
GIVES_HANDLE(curandCreateGenerator)
UNUSED(cuCtxDestroy_v2) UNUSED(cuMemAlloc_v2) UNUSED(cuMemFree_v2) UNUSED(cuMemcpyPeerAsync)

int curandDestroyGenerator() { return has_faulted ? 999 : 0; }
int cuInit() { return visible.empty() ? NO_DEVICE : OK; }
int cuDriverGetVersion(int *version) { return *version = driver_version, OK; }
int cuDeviceGetCount(int *count) { return *count = visible.size(), OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, size_t(ordinal) < visible.size() ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in %d", visible[device].index), OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, visible[device].uuid_byte(), 16), OK; }
int cuDeviceGetUuid(char *uuid, int device) { return cuDeviceGetUuid_v2(uuid, device); }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = visible[device].bytes, OK; }
int cuDevicePrimaryCtxRetain(const Card **context, int device) { return *context = &visible[device], OK; }
int cuCtxSetCurrent(const Card *context) { return current = context, OK; }
int cuCtxGetCurrent(const Card **context) { return *context = current, OK; }
int cuStreamIsCapturing(void *, int *status) { return *status = 0, OK; }
int cuGetErrorString(int, const char **text) { return *text = "says the stand-in", OK; }

// An event holds the time at which it was recorded, if it was made for timing.
int cuEventCreate(double **event, unsigned flags) {
  constexpr unsigned DISABLE_TIMING = 2;
  return *event = new double(flags & DISABLE_TIMING ? NAN : 0.0), OK;
}
int cuEventRecord(double *event) { return *event = std::isnan(*event) ? NAN : card_clock, OK; }
int cuEventDestroy_v2(double *event) { return delete event, OK; }
int cuEventElapsedTime(float *milliseconds, const double *start, const double *end) {
  *milliseconds = 1e3 * (*end - *start);
  return std::isnan(*milliseconds) ? INVALID_VALUE : OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  return current ? (*total = current->bytes, *free = current->bytes - occupied_bytes(), OK) : INVALID_CONTEXT;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MEMORY_POOLS_SUPPORTED = 115 };
  int capability = visible[device].capability;
  switch (attribute) {
    case CAPABILITY_MAJOR: return *value = capability / 10, OK;
    case CAPABILITY_MINOR: return *value = capability % 10, OK;
    case MEMORY_POOLS_SUPPORTED: return *value = 1, OK;
    default: return INVALID_VALUE;
  }
}

// NVML sees every card, whatever CUDA_VISIBLE_DEVICES says.
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = installed.size(), OK; }
int nvmlDeviceGetName(const Card *card, char *name, unsigned size) { return snprintf(name, size, "Stand-in %d", card->index), OK; }
int nvmlSystemGetDriverVersion(char *version) { return strcpy(version, getenv("STAND_IN_DRIVER") ?: "0"), OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Card **card) {
  return index < installed.size() ? (*card = &installed[index], 0) : NVML_NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const Card **found) {
  for (auto &card : installed) {
    if (card.uuid() == uuid) return *found = &card, OK;
  }
  return NVML_NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(const Card *, unsigned *rates) {
  return nvml_answers ? (rates[0] = rates[1] = 50, 0) : NVML_NOT_SUPPORTED;
}

// After a version: total, reserved, free, used.
int nvmlDeviceGetMemoryInfo_v2(const Card *card, size_t *memory) {
  if (!nvml_answers) return NVML_NOT_SUPPORTED;
  return memory[1] = card->bytes, memory[2] = 0, memory[3] = card->bytes - occupied_bytes(), memory[4] = occupied_bytes(), OK;
}
}
