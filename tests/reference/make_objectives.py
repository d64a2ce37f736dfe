#!/usr/bin/env python3
"""Write the numbers that TRL gives for preference training.

    make_objectives.py OUT [--seed N] [--hidden N] [--heads N] [--kv-heads N] [--mlp N] [--layers N]

`check --cases OUT` holds a binary to them. The template ends a turn at its stop token, since TRL would
also train a line break after it. Every step is a full one, since TRL averages a short step's batches unevenly.
"""

import argparse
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


def preference_case(out: Path, name: str, objective: str, adapter: str, accumulation: int = 2, **settings: Any) -> Case:
    training = make.TRAINING | {"gradient_accumulation_steps": accumulation}
    config = {
        "base_model": "../models/llama", "data_dir": f"../{PREFERENCES}", "init_adapter": f"../adapters/{adapter}",
        "objective": objective, **settings, **training,
    }  # fmt: skip
    path = out / "recipes" / f"{name.replace('/', '-')}.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    base, tokenizer = peer.load_base(out / "models/llama")
    model = peft.PeftModel.from_pretrained(base, out / "adapters" / adapter, is_trainable=True)
    rows = datasets.Dataset.from_list([as_conversation(row) for row in peer.read_rows(out / PREFERENCES / "train.jsonl")])
    trainer, arguments, fixed = TRAINERS[objective]
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments(
            output_dir=folder, per_device_train_batch_size=training["train_batch_size"], num_train_epochs=training["num_epochs"],
            warmup_steps=training["warmup_ratio"], train_sampling_strategy="sequential", save_strategy="no", report_to="none",
            disable_tqdm=True, use_cpu=True, bf16=False, gradient_checkpointing=False,
            **{key: training[key] for key in peer.SAME_NAME_IN_TRAINER if key in training}, **fixed, **settings,
        )  # fmt: skip
        trainer = trainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    steps = [{key: row[key] for key in ("step", "loss", "grad_norm", "learning_rate")} for row in trainer.state.log_history if "loss" in row]
    file = "data/pairs/train.jsonl"
    return {
        "name": name, "kind": "train", "config": str(path.relative_to(out)), "model": "models/llama", "data": file, "steps": steps,
        **peer.evaluate(model.eval(), [peer.encode(tokenizer, row) for row in peer.read_rows(out / file)]),
    }  # fmt: skip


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    for flag, default in {"seed": 0, "hidden": 64, "heads": 4, "kv-heads": 2, "mlp": 96, "layers": 2}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    size = parser.parse_args()
    out = size.out.resolve()
    hf.set_seed(size.seed)
    hf.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    shutil.rmtree(out, ignore_errors=True)
    make.write_data(out)
    write_preferences(out)
    make.CHATML = make.CHATML.replace("<|im_end|>\\n", "<|im_end|>")
    make.write_model(out / "models/llama", make.model_configs(size)["llama"], make.make_tokenizer())
    write_adapters(out)
    lines = [json.dumps(case, ensure_ascii=False) for case in cases(out)]
    (out / "cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
