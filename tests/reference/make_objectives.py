#!/usr/bin/env python3
"""Write the numbers that TRL gives for preference and reward training, and PEFT for trained embeddings.

    make_objectives.py OUT [--seed N] [--hidden N] [--heads N] [--kv-heads N] [--mlp N] [--layers N]

`check --cases OUT` holds a binary to them. The template ends a turn at its stop token, since TRL would
also train a line break after it. Every step is a full one, since TRL averages a short step's batches unevenly.

grpo.json has replies and rewards that are drawn at random, and TRL's steps on them. A unit test trains on the same ones.
"""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import make
import peft
import transformers as hf
import trl
import yaml
from make import Case, peer, sentence
from safetensors.torch import load_file, save_file
from trl.experimental import cpo, orpo

PREFERENCES = "data/preferences"
TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
    "simpo": (cpo.CPOTrainer, cpo.CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0}),
}


def write_preferences(out: Path) -> None:
    def pair() -> Case:
        opening = sentence(4) + " " if random.random() < 0.4 else ""
        return {"prompt": sentence(), "chosen": opening + sentence(), "rejected": opening + sentence()}

    (out / PREFERENCES).mkdir()
    (out / PREFERENCES / "train.jsonl").write_text("".join(json.dumps(pair(), ensure_ascii=False) + "\n" for _ in range(24)))


def as_conversation(row: Case) -> Case:
    def turn(key: str) -> list[Case]:
        return [{"role": "user" if key == "prompt" else "assistant", "content": row[key]}]

    return {key: turn(key) for key in row}


def write_recipe(out: Path, name: str, adapter: str, data: str, settings: Case) -> str:
    config = {"base_model": "../models/llama", "data_dir": f"../{data}", "init_adapter": f"../adapters/{adapter}", **settings}
    path = out / "recipes" / f"{name.replace('/', '-')}.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return str(path.relative_to(out))


def load(out: Path, adapter: str) -> tuple[Any, Any]:
    base, tokenizer = peer.load_base(out / "models/llama")
    return peft.PeftModel.from_pretrained(base, out / "adapters" / adapter, is_trainable=True), tokenizer


def train(trainer: Any) -> list[Case]:
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return [{key: row[key] for key in ("step", "loss", "grad_norm", "learning_rate")} for row in trainer.state.log_history if "loss" in row]


def preference_case(out: Path, name: str, objective: str, adapter: str, accumulation: int = 2, **settings: Any) -> Case:
    training = make.TRAINING | {"gradient_accumulation_steps": accumulation}
    recipe = write_recipe(out, name, adapter, PREFERENCES, {"objective": objective, **settings, **training})
    model, tokenizer = load(out, adapter)
    rows = datasets.Dataset.from_list([as_conversation(row) for row in peer.read_rows(out / PREFERENCES / "train.jsonl")])
    trainer, arguments, fixed = TRAINERS[objective]
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments(**peer.trainer_arguments(training, folder), use_cpu=True, **fixed, **settings)
        steps = train(trainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer))
    file = "data/pairs/train.jsonl"
    return {
        "name": name, "kind": "train", "config": recipe, "model": "models/llama", "data": file, "steps": steps,
        **peer.evaluate(model.eval(), [peer.encode(tokenizer, row) for row in peer.read_rows(out / file)]),
    }  # fmt: skip


def grpo_case(out: Path, name: str, adapter: str, **settings: Any) -> Case:
    """Six steps of two groups. Some replies do not end, and one group in four has no spread."""
    training = make.TRAINING | {"train_batch_size": 4, "max_steps": 6, "learning_rate": 0.01}
    settings = {"num_generations": 4, "max_completion_length": 9, "reward_weights": [1.0, 0.3], **settings}
    recipe = write_recipe(out, name, adapter, "data/pairs", {"objective": "grpo", "rewards": ["chrf", "length"], **settings, **training})
    model, tokenizer = load(out, adapter)
    prompts = [as_conversation(row)["prompt"] for row in peer.read_rows(out / "data/pairs/train.jsonl")]
    words = sorted(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder))
    rollouts: list[list[Case]] = []

    def reply(prompt: list[Case], is_flat: bool) -> Case:
        ids = (random.choices(words, k=random.randint(0, 11)) + [tokenizer.convert_tokens_to_ids("<|im_end|>")])[:9]
        return {"prompt": prompts.index(prompt), "ids": ids, "rewards": [1 if is_flat else random.randint(0, 8) / 4 for _ in range(2)]}

    def roll_out(asked: list[list[Case]], _: Any) -> Case:
        rollouts.append([reply(prompt, prompts.index(prompt) % 4 == 2) for prompt in asked])
        prompt_ids = [tokenizer(peer.render(tokenizer, prompt, True), add_special_tokens=False).input_ids for prompt in asked]
        return {"prompt_ids": prompt_ids, "completion_ids": [own["ids"] for own in rollouts[-1]], "logprobs": None}

    rewards = [lambda index=index, **_: [own["rewards"][index] for own in rollouts[-1]] for index in range(2)]
    rows = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(**peer.trainer_arguments(training, folder), use_cpu=True, shuffle_dataset=False, **settings)
        steps = train(trl.GRPOTrainer(model, rewards, arguments, rows, processing_class=tokenizer, rollout_func=roll_out))
    return {"name": name, "config": recipe, "rollouts": rollouts, "steps": steps}


def write_adapters(out: Path) -> None:
    make.write_adapter(out, "llama-lora", peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, target_modules="all-linear"))
    fresh = shutil.copytree(out / "adapters/llama-lora", out / "adapters/llama-fresh") / "adapter_model.safetensors"
    save_file({key: value * ("lora_B" not in key) for key, value in load_file(fresh).items()}, fresh, {"format": "pt"})


def cases(out: Path) -> Iterator[Case]:
    yield preference_case(out, "dpo/fresh", "dpo", "llama-fresh")
    yield preference_case(out, "dpo/continued", "dpo", "llama-lora", beta=0.3)
    yield preference_case(out, "dpo/ipo", "dpo", "llama-lora", loss_type="ipo", beta=0.5)
    yield preference_case(out, "orpo/train", "orpo", "llama-lora", 1, beta=0.4)
    yield preference_case(out, "simpo/train", "simpo", "llama-lora", beta=2.0, simpo_gamma=0.7)


def grpo_cases(out: Path) -> Iterator[Case]:
    yield grpo_case(out, "grpo/dapo", "llama-lora")
    yield grpo_case(out, "grpo/kl", "llama-lora", loss_type="grpo", beta=0.2, temperature=0.7)
    yield grpo_case(out, "grpo/dr", "llama-fresh", loss_type="dr_grpo", scale_rewards="none", mask_truncated_completions=True)
    yield grpo_case(out, "grpo/clipped", "llama-lora", num_iterations=3, epsilon=0.05, epsilon_high=0.1, beta=0.1, scale_rewards="batch")


def vocabulary_cases(out: Path) -> Iterator[Case]:
    options = {
        "saved": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        "embedding": {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
        "tokens": {"target_modules": ["v_proj"], "trainable_token_indices": [1, 2, 300]},
    }
    for kind, option in options.items():
        name, adapter, file = f"vocabulary/{kind}", f"llama-{kind}", "data/pairs/train.jsonl"
        make.write_adapter(out, adapter, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **option))
        base, tokenizer = peer.load_base(out / "models/llama")
        model = peft.PeftModel.from_pretrained(base, out / "adapters" / adapter)
        expected = peer.evaluate(model, [peer.encode(tokenizer, row) for row in peer.read_rows(out / file)])
        whole = {"name": name, "kind": "eval", "flags": make.mix_flags("models/llama", {"a": adapter}, []), "data": file, **expected}
        yield whole
        yield whole | {"name": f"{name}-merged", "kind": "export", "format": "merged"}
        yield whole | {"name": f"{name}-peft", "kind": "export", "format": "peft"}
        yield make.train_case(out, f"{name}-train", adapter, weight_decay=0.0)


def main() -> None:
    size = make.start(__doc__)
    out = size.out
    datasets.disable_progress_bars()
    shutil.rmtree(out, ignore_errors=True)
    make.write_data(out)
    write_preferences(out)
    make.CHATML = make.CHATML.replace("<|im_end|>\\n", "<|im_end|>")
    make.write_model(out / "models/llama", make.model_configs(size)["llama"], make.make_tokenizer())
    write_adapters(out)
    preferences = list(cases(out))
    make.write_cases(out / "grpo.json", grpo_cases(out))
    make.write_cases(out / "cases.json", [*preferences, *vocabulary_cases(out)])


if __name__ == "__main__":
    main()
