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
#include "divergence.cuh"
#include "dropout.cuh"
#include "expert_factors.cuh"
#include "experts.cuh"
#include "gating.cuh"
#include "lora.cuh"
#include "loss.cuh"
#include "norm.cuh"
#include "optimizer.cuh"
#include "quantized_matmul.cuh"
#include "rope.cuh"
#include "routing.cuh"
#include "row_norms.cuh"
#include "rows.cuh"
#include "sampling.cuh"
#include "scan_gradients.cuh"
#include "scan_scores.cuh"
#include "scan_steps.cuh"
#include "scan_sweeps.cuh"
