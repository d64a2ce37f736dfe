#pragma once
#include "kernel.h"

const Kernel *find_kernel(const char *name);
void launch(const Kernel *, dim3 grid, dim3 block, void **arguments);
