# Builds the stand-in driver. tests/gpu/emulate runs this.

BUILD := $(abspath ../../../target/cuda)
OUT := $(BUILD)/stand-in
INCLUDE := $(BUILD)/toolkit/targets/x86_64-linux/include
KERNELS := $(abspath ../../../src/ops/kernels)

# Where cargo found the source of candle's kernels, and the PTX that nvcc made of it.
PROFILES := $(BUILD)/release $(BUILD)/../debug
CANDLE := $(dir $(shell grep -o -m 1 '[^ ]*/src/lib.rs' $$(ls -t $(addsuffix /deps/candle_kernels-*.d,$(PROFILES)) 2>/dev/null | head -n 1)))
CANDLE_PTX := $(dir $(shell ls -t $(addsuffix /build/candle-kernels-*/out/affine.ptx,$(PROFILES)) 2>/dev/null | head -n 1))

COMPILE := g++ -std=c++17 -O2 -ftree-vectorize -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE -w -fmax-errors=5 -fPIC \
  -fno-semantic-interposition -I $(CURDIR) -I $(INCLUDE) -I $(INCLUDE)/cccl
# A card faults on a vector that is not aligned, and a CPU does not.
CHECKS := -fsanitize=alignment,bounds -fno-sanitize-recover=all
# Each element type's templates and inline functions have the same names, so they stay inside their library.
COMPILE_MODULE = $(COMPILE) $(CHECKS) -shared -fvisibility-inlines-hidden -Wl,-Bsymbolic -DELEMENT=$* -x c++ $< -o $@

OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp)) \
  $(patsubst %,$(OUT)/candle/%.o,affine binary cast fill indexing reduce ternary unary)
MODULES := $(patsubst %,$(OUT)/%.so,bf16 f16 f32)

$(OUT)/libcuda.so.1: $(OBJECTS) $(MODULES)
	g++ -shared -Wl,-Bsymbolic $(OBJECTS) -Wl,--no-as-needed $(MODULES) -o $@
	ln -sf libcuda.so.1 $(OUT)/libnvidia-ml.so.1
	ln -sf libcuda.so.1 $(OUT)/libnccl.so.2

$(OUT)/%.o: %.cpp launch.h kernel.h
	mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

# Only the kernels that nvcc has made for the card are registered. The header that is left empty has only atomics that
# no kernel here uses.
$(OUT)/candle/%.o: $(CANDLE)%.cu launch.h kernel.h
	mkdir -p $(@D)/$*
	cp $< $(CANDLE)*.cuh $(@D)/$* && : >$(@D)/$*/compatibility.cuh
	{ printf '#include "kernel.h"\n#define __CUDA_ARCH__ 800\n#include "$*.cu"\n'; \
	  sed -n 's/^\.visible \.entry \(\w*\).*/REGISTER(\1)/p' $(CANDLE_PTX)$*.ptx | sort -u; } >$(@D)/$*/all.cpp
	$(COMPILE) -c $(@D)/$*/all.cpp -o $@

# In f32 the products are the kernels' own loops, which g++ unrolls only if it is asked to.
$(OUT)/f32.so: COMPILE += -fpeel-loops
$(OUT)/%.so: $(KERNELS)/module.cu $(wildcard $(KERNELS)/*.cuh) hardware.cuh launch.h kernel.h
	mkdir -p $(@D)
	$(COMPILE_MODULE)

# A module of changed kernels, for LORADECK_KERNEL_DIR: `make CHANGED=DIR DIR/f32.fatbin`, with their source in DIR.
$(CHANGED)/%.fatbin: $(CHANGED)/module.cu
	$(COMPILE_MODULE)
