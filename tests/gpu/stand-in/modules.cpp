// Loading modules and launching their kernels.
//
// The kernels of candle and of loradeck are compiled into the stand-in, so an image in memory is only checked for the
// card's compute capability. A module that is loaded from a file may be a shared library of other kernels.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "launch.h"

namespace {
constexpr char FATBIN_MAGIC[] = "\x50\xed\x55\xba", ELF_MAGIC[] = "\177ELF";

struct Module {
  std::map<std::string, Kernel> kernels;
  std::map<std::string, std::pair<const void *, size_t>> globals;
};

Module &built_in() {
  static Module module;
  return module;
}

Module *loading;
std::mutex mutex;

int load_image(Module **module, const char *image) {
  int capability = card_capability();
  if (!capability) return INVALID_CONTEXT;
  *module = &built_in();
  if (!memcmp(image, FATBIN_MAGIC, 4)) return capability >= 80 ? OK : NO_BINARY_FOR_GPU;
  int target;
  char suffix;
  const char *line = strstr(image, ".target sm_");
  if (!line || sscanf(line, ".target sm_%d%c", &target, &suffix) != 2) return INVALID_IMAGE;
  if (!is_driver_new_enough()) return UNSUPPORTED_PTX_VERSION;
  count_compiled(strlen(image));
  // PTX runs on its own architecture and later ones, unless it uses that architecture's special features.
  return (suffix == 'a' ? capability == target : capability >= target) ? OK : NO_BINARY_FOR_GPU;
}
}  // namespace

bool register_kernel(Kernel kernel) {
  return (loading ? *loading : built_in()).kernels.emplace(kernel.name, kernel).second;
}

bool register_global(const char *name, const void *address, size_t bytes) {
  return (loading ? *loading : built_in()).globals.emplace(name, std::pair(address, bytes)).second;
}

extern "C" {
int cuModuleLoadData(Module **module, const char *image) { return load_image(module, image); }

int cuModuleLoad(Module **module, const char *path) {
  std::ifstream file(path);
  if (!file) return FILE_NOT_FOUND;
  std::string image(std::istreambuf_iterator<char>(file), {});
  if (image.size() < 4) return INVALID_IMAGE;
  if (image.compare(0, 4, ELF_MAGIC)) return load_image(module, image.c_str());
  std::lock_guard guard(mutex);
  static std::map<std::string, Module> libraries;
  *module = loading = &libraries[path];
  bool is_loaded = dlopen(path, RTLD_NOW);
  loading = nullptr;
  return is_loaded ? OK : INVALID_IMAGE;
}

int cuModuleGetFunction(Kernel **kernel, Module *module, const char *name) {
  auto found = module->kernels.find(name);
  return found == module->kernels.end() ? NOT_FOUND : (*kernel = &found->second, OK);
}

int cuModuleGetGlobal_v2(const void **address, size_t *bytes, Module *module, const char *name) {
  auto found = module->globals.find(name);
  return found == module->globals.end() ? NOT_FOUND : (std::tie(*address, *bytes) = found->second, OK);
}

int cuFuncSetAttribute(Kernel *kernel, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
  if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || size_t(value) > card_shared_bytes()) return INVALID_VALUE;
  return kernel->most_shared = value, OK;
}

int cuLaunchKernel(const Kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, void *, void **arguments) {
  std::lock_guard guard(mutex);
  if (has_faulted) return ILLEGAL_ADDRESS;
  if (!card_capability()) return INVALID_CONTEXT;
  bool grid_fits = gx && gy && gz && gx < 1u << 31 && gy <= 65535 && gz <= 65535;
  bool block_fits = bx && by && bz && bz <= 64 && size_t(bx) * by * bz <= 1024;
  if (!grid_fits || !block_fits || shared_bytes > kernel->most_shared) return INVALID_VALUE;
  is_inspecting = true, has_stray_span = false;
  kernel->inspect(arguments);
  is_inspecting = false;
  if (has_stray_span) {
    fprintf(stderr, "stand-in: %s is given a tensor that is not in the card's memory\n", kernel->name);
    return has_faulted = true, ILLEGAL_ADDRESS;
  }
  count_launch(kernel->name);
  // As on a card, a fault shows only at a later call.
  if (computes) launch(*kernel, {gx, gy, gz}, {bx, by, bz}, shared_bytes, arguments);
  return OK;
}
}
