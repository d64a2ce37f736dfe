// All the fused kernels, as one CUDA module for one element type.
//
// It is compiled three times, with ELEMENT defined as bf16, f16 and f32. Activations have that type. Sums, norms'
// weights, LoRA factors and the optimiser's buffers are always f32. No kernel uses atomics, so a result never depends
// on the order in which blocks run.

#include "activation.cuh"
#include "attention_backward.cuh"
#include "attention_forward.cuh"
#include "convolution.cuh"
#include "decoding.cuh"
#include "dequantize.cuh"
#include "dropout.cuh"
#include "experts.cuh"
#include "gating.cuh"
#include "lora.cuh"
#include "loss.cuh"
#include "norm.cuh"
#include "optimizer.cuh"
#include "rope.cuh"
#include "routing.cuh"
#include "rows.cuh"
#include "sampling.cuh"
#include "scan_backward.cuh"
#include "scan_forward.cuh"
#include "scan_steps.cuh"
