"""The cases of the kernels' benchmark, and what PyTorch does for each. src/ops/bench/cases.rs has our side.

A case is an operation with its sizes. A function here is given those, and returns a call that queues the work once.
"""

from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], object]

LONG = "rows=2 tokens=2048"
ROUTED = "experts=128 chosen=8"
WITH_BACKWARD = [
    f"attention {LONG} heads=32 key_heads=8 size=64",
    f"attention {LONG} heads=32 key_heads=8 size=128",
    f"attention {LONG} heads=8 key_heads=2 size=256",
    f"scan {LONG} heads=16 key_heads=16 key_size=128 size=128 delta=1",
    f"experts tokens=4096 {ROUTED} depth=2048 width=1536",
    f"experts tokens=4096 {ROUTED} depth=2048 width=1536 rank=16",
    f"experts tokens=4096 {ROUTED} depth=2048 width=1536 mxfp4=1",
    f"experts tokens=320 {ROUTED} depth=2048 width=1536",
    "matmul tokens=2048 depth=768 width=50257",
    "norm tokens=4096 width=2048",
    "norm tokens=65536 width=128",
    "activation tokens=4096 width=8192",
    "convolution tokens=4096 width=6144",
]
CASES = [
    *(case + direction for case in WITH_BACKWARD for direction in ["", " backward=1"]),
    *(
        f"{operation} tokens={tokens} width={width} rank=16{factor}"
        for operation in ["lora_project", "lora_expand", "lora_gradient"]
        for tokens, width in [(4096, 8192), (4096, 1024), (320, 4864)]
        for factor in ["", " of_a=1"]
    ),
    f"route tokens=4096 {ROUTED}",
    "cross_entropy tokens=1024 width=128256",
    "cross_entropy tokens=2048 width=50257",
    "divergence tokens=1024 width=128256",
    *(
        f"matmul tokens={tokens} depth=4096 width=14336 {form}=1"
        for tokens in [1, 16]
        for form in ["q4", "q8", "mxfp4"]
    ),
    "matmul tokens=64 depth=4096 width=14336 q4=1",
    "decoding rows=1 tokens=8192 heads=32 key_heads=8 size=128",
    "decoding rows=16 tokens=2048 heads=32 key_heads=8 size=128",
    "pick rows=16 width=151936",
    "pick rows=16 width=151936 sampled=1",
    "pick rows=16 width=151936 sampled=1 top_k=50 top_p=90",
]


def random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)


def either_pass(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], backward: int) -> Call:
    if not backward:
        return lambda: function(*inputs)
    y = function(*(tensor.requires_grad_() for tensor in inputs))
    dy = torch.rand_like(y)
    return lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True)


def attention(rows: int, tokens: int, heads: int, key_heads: int, size: int, backward: int = 0) -> dict[str, Call]:
    def by(backend: SDPBackend) -> Call:
        def attend(*qkv: torch.Tensor) -> torch.Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

        inputs = [random(rows, tokens, count, size).transpose(1, 2) for count in [heads, key_heads, key_heads]]
        return either_pass(attend, inputs, backward)

    calls = {"flash": by(SDPBackend.FLASH_ATTENTION)}
    if size <= 128:
        calls["cuDNN"] = by(SDPBackend.CUDNN_ATTENTION)
    return calls


def scan(rows: int, tokens: int, heads: int, key_size: int, size: int, backward: int = 0, **_: int) -> Call:
    """This is transformers' own form of the delta rule, which it uses where flash-linear-attention is not installed."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k = (random(rows, tokens, heads, key_size) / 10 for _ in range(2))
    inputs = [q, k, random(rows, tokens, heads, size), -random(rows, tokens, heads).float().abs() / 10]
    inputs.append(random(rows, tokens, heads).abs())
    return either_pass(lambda *inputs: torch_chunk_gated_delta_rule(*inputs)[0], inputs, backward)


def experts(
    tokens: int, experts: int, chosen: int, depth: int, width: int, rank: int = 0, backward: int = 0, **_: int
) -> Call:
    """The weights are never quantised, and the adapter's factors are contiguous and in bf16 already."""
    ends = random(tokens, experts).topk(chosen).indices.flatten().bincount(minlength=experts).cumsum(0).int()
    weights = random(experts, width, depth).mT

    def product(x: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
        y = torch._grouped_mm(x, weights, ends)
        if factors:
            y = y + torch._grouped_mm(torch._grouped_mm(x, factors[0].mT, ends), factors[1].mT, ends)
        return y

    factors = [random(experts, rank, depth), random(experts, width, rank)] if rank else []
    return either_pass(product, [random(tokens * chosen, depth), *factors], backward)


def route(tokens: int, experts: int, chosen: int) -> Call:
    logits = random(tokens, experts)
    return lambda: logits.softmax(-1, dtype=torch.float32).topk(chosen).indices.flatten().sort()


def matmul(tokens: int, depth: int, width: int, backward: int = 0, **_: int) -> Call:
    """The weight is never quantised."""
    weight = random(width, depth) if backward else random(width, depth).T
    x = random(tokens, len(weight))
    return lambda: x @ weight


def dropped(x: torch.Tensor, of_a: int) -> torch.Tensor:
    return functional.dropout(x, 0.05) if of_a else x


def lora_project(tokens: int, width: int, rank: int, of_a: int = 0) -> Call:
    x = random(tokens, width)
    factor = random(width, rank)
    return lambda: dropped(x, of_a) @ factor


def lora_expand(tokens: int, width: int, rank: int, of_a: int = 0) -> Call:
    u = random(tokens, rank)
    factor = random(rank, width)
    return lambda: dropped(u @ factor, of_a)


def lora_gradient(tokens: int, width: int, rank: int, **_: int) -> Call:
    """PyTorch has kept the input as dropout left it."""
    x = random(tokens, width)
    u = random(tokens, rank)
    return lambda: x.T @ u


def norm(tokens: int, width: int, backward: int = 0) -> Call:
    weight = random(width)
    inputs = [random(tokens, width), random(tokens, width)]
    return either_pass(lambda x, residual: functional.rms_norm(x + residual, [width], weight), inputs, backward)


def activation(tokens: int, width: int, backward: int = 0) -> Call:
    inputs = [random(tokens, width), random(tokens, width)]
    return either_pass(lambda gate, up: functional.silu(gate) * up, inputs, backward)


def convolution(tokens: int, width: int, backward: int = 0) -> Call:
    taps = random(width, 1, 4)
    return either_pass(
        lambda x: functional.conv1d(x.mT, taps, padding=3, groups=width), [random(1, tokens, width)], backward
    )


def cross_entropy(tokens: int, width: int) -> Call:
    logits = random(tokens, width).requires_grad_()
    targets = torch.full([tokens], 7, device="cuda")
    return lambda: torch.autograd.grad(functional.cross_entropy(logits.float(), targets), logits)


def divergence(tokens: int, width: int) -> Call:
    logits = random(tokens, width).requires_grad_()
    teacher = random(tokens, width)

    def loss() -> torch.Tensor:
        log_probs = [functional.log_softmax(of_model.float(), -1) for of_model in [logits, teacher]]
        return functional.kl_div(*log_probs, reduction="batchmean", log_target=True)

    return lambda: torch.autograd.grad(loss(), logits)


def decoding(rows: int, tokens: int, heads: int, key_heads: int, size: int) -> Call:
    qkv = [random(rows, heads, 1, size), random(rows, key_heads, tokens, size), random(rows, key_heads, tokens, size)]
    return lambda: functional.scaled_dot_product_attention(*qkv, enable_gqa=True)


def pick(rows: int, width: int, sampled: int = 0, top_k: int = 0, top_p: int = 0) -> Call:
    """`top_p` is in percent."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = 10 * random(rows, width)

    def sample() -> object:
        scores = logits.float()
        if top_k:
            scores = TopKLogitsWarper(top_k)(None, scores)
        if top_p:
            scores = TopPLogitsWarper(top_p / 100)(None, scores)
        return (scores.softmax(-1).multinomial(1) if sampled else scores.argmax(-1)).tolist()

    return sample


OPERATIONS = [attention, scan, experts, route, matmul, lora_project, lora_expand, lora_gradient, norm, activation]
OPERATIONS += [convolution, cross_entropy, divergence, decoding, pick]


def calls_for(case: str) -> dict[str, Call]:
    """PyTorch's ways to do a case, by their names if there are several."""
    name, *words = case.split()
    sizes = {key: int(size) for key, size in (word.split("=") for word in words)}
    calls = next(operation for operation in OPERATIONS if operation.__name__ == name)(**sizes)
    return calls if isinstance(calls, dict) else {"": calls}
