"""The jobs that are raced: the shapes of real models with random weights, and rows of random words."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import yaml

from .program import TESTS, Program

WORDS = [f"w{number}" for number in range(1000)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Model:
    name: str
    model_type: str
    sizes: dict[str, int]
    # The Python packages without which transformers has only slow kernels for it.
    fast_kernels: tuple[str, ...] = ()


QWEN = Model(
    "Qwen2.5-0.5B",
    "qwen2",
    {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
    },
)
LLAMA = Model(
    "Llama-3.2-1B",
    "llama",
    {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
)
HYBRID = Model(
    "Qwen3.5-0.8B",
    "qwen3_5_text",
    {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "vocab_size": 248320,
        "linear_num_value_heads": 16,
    },
    fast_kernels=("fla", "causal_conv1d"),
)
SPARSE = Model(
    "4 layers of Qwen3-30B-A3B",
    "qwen3_moe",
    {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "head_dim": 128,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
)
SMALL_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 2048,
    "num_experts": 16,
}


@dataclass(frozen=True)
class Job:
    family: str
    work: str
    model: Model
    # The tokens in a row, or 0 for chat rows. A job that generates writes this many.
    tokens: int
    steps: int
    speed_target: float
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.work}, {self.model.name}"


def jobs(small: bool) -> list[Job]:
    # PEFT has no dropout on experts.
    on_experts = {
        "r": 16,
        "alpha": 32,
        "dropout": 0.0,
        "bias": "none",
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "target_parameters": ["gate_up_proj", "down_proj"],
    }
    full_size = [
        Job("dense", "chat rows", QWEN, tokens=0, steps=60, speed_target=3.0),
        Job("dense", "long rows", LLAMA, tokens=2048, steps=20, speed_target=1.5),
        Job("hybrid", "chat rows", HYBRID, tokens=0, steps=30, speed_target=3.0),
        Job("hybrid", "long rows", HYBRID, tokens=2048, steps=10, speed_target=1.5),
        Job("sparse", "chat rows", SPARSE, tokens=0, steps=40, speed_target=3.0, settings={"lora": on_experts}),
        Job("sparse", "long rows", SPARSE, tokens=2048, steps=20, speed_target=1.5, settings={"lora": on_experts}),
        Job("q4", "q4 long rows", LLAMA, tokens=2048, steps=20, speed_target=1.5, settings={"quantize": "q4"}),
        Job("generation", "generation", LLAMA, tokens=128, steps=1, speed_target=3.0),
        Job("generation", "q4 generation", LLAMA, tokens=128, steps=1, speed_target=3.0, settings={"quantize": "q4"}),
    ]
    return [shrunk(job) for job in full_size] if small else full_size


def shrunk(job: Job) -> Job:
    sizes = {key: SMALL_SIZES.get(key, size) for key, size in job.model.sizes.items()}
    model = replace(job.model, name=f"small {job.model.model_type}", sizes=sizes)
    return replace(job, model=model, tokens=job.tokens // 8, steps=min(job.steps, 10))


def words(draws: random.Random, least: int, most: int) -> str:
    return " ".join(draws.choices(WORDS, k=draws.randint(least, most)))


def write_model(folder: Path, model: Model, device: str) -> None:
    vocabulary = ["<|im_end|>", "<|im_start|>", "system", "user", "assistant", *WORDS]
    ids = {word: number for number, word in enumerate(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(vocabulary[:2])
    saved = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=vocabulary[0])
    saved.chat_template = TEMPLATE
    saved.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        model.model_type, tie_word_embeddings=True, eos_token_id=0, max_position_embeddings=8192, **model.sizes
    )
    torch.manual_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def model_folder(program: Program, model: Model) -> Path:
    """The model's files, which its first job writes."""
    folder = program.scratch / model.model_type
    if not folder.exists():
        unfinished = program.new_folder()
        write_model(unfinished, model, program.device)
        unfinished.rename(folder)
    return folder


def write_job(program: Program, job: Job) -> Path:
    """Writes the job's rows and its config, and gives the config's path."""
    draws = random.Random(0)
    if job.tokens:
        batch = {"system_prompt": None, "max_seq_length": job.tokens, "train_batch_size": 2}
        rows = [{"text": words(draws, job.tokens, job.tokens)} for _ in range(2 * job.steps)]
    else:
        # The lengths are those of the CPU's chat race: 33 tokens shared, about 38 more in a row, 13 of them trained.
        batch = {"system_prompt": words(draws, 28, 28), "train_batch_size": 8}
        rows = [{"prompt": words(draws, 12, 34), "completion": words(draws, 7, 17)} for _ in range(8 * job.steps)]
    config = yaml.safe_load((TESTS / "peer/chat.yaml").read_text()) | batch | job.settings
    config |= {"base_model": str(model_folder(program, job.model)), "data_dir": ".", "train_rows": len(rows)}
    config |= {"device": program.device, "bf16": program.device == "cuda"}
    folder = program.new_folder()
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    return folder / "train.yaml"
