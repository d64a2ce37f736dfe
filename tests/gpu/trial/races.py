"""Races loradeck against PEFT, in training and in generation."""

import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peft
import torch
import yaml

from .program import Program
from .shapes import WORDS, Job, write_job
from .table import Finding

# These are on the path once `program` has been imported.
import peer  # isort: skip
import race as training_race  # isort: skip

MEMORY_TARGET = 0.6
# The two programs draw other first weights and other dropout masks.
LOSS_TOLERANCE = 0.1
BATCH_ROWS = 16


def handicaps(job: Job) -> str:
    """What PEFT runs without on this machine, as the end of a row."""
    missing = [package for package in job.model.fast_kernels if not importlib.util.find_spec(package)]
    said = f"; PEFT lacks its fast kernels for this family ({', '.join(missing)})" if missing else ""
    if "quantize" in job.settings and not peer.can_quantize():
        said += "; PEFT's weights are not quantised, for want of bitsandbytes on a card"
    return said


def race_training(program: Program, job: Job, rounds: int) -> Finding:
    config = write_job(program, job)
    on_card = program.device == "cuda"
    ratios = training_race.race(str(program.binary), config, config.parent, rounds, on_card)
    found = f"{ratios['speed']}× PEFT's speed, {ratios['last_loss']}× its last loss"
    composed = json.loads((config.parent / "loradeck-0/run.json").read_text())["kernels"]["composed"]
    if composed:
        found += f", with {', '.join(composed)} composed"
    is_right = abs(ratios["last_loss"] - 1) <= LOSS_TOLERANCE and not composed
    if not on_card:
        return Finding(is_right, f"{found}; the targets are for a card")
    is_met = ratios["speed"] >= job.speed_target and ratios["memory"] <= MEMORY_TARGET
    targets = f"targets: {job.speed_target}× and {MEMORY_TARGET}×"
    return Finding(is_right and is_met, f"{found}, {ratios['memory']}× its memory ({targets})")


def prompts(rows: int) -> list[str]:
    return [" ".join(WORDS[20 * row : 20 * row + 20]) for row in range(rows)]


def train_adapter(program: Program, config: Path) -> Path:
    """An adapter on every linear layer, which is too weak to end a reply early."""
    program.json("train", config, "--set=learning_rate=1e-6", "--run-dir", config.parent / "run")
    return config.parent / "run/adapter"


@dataclass
class Written:
    tokens: int
    seconds: float


def write_in_loradeck(
    program: Program, config: Path, adapter: Path, rows: int, tokens: int, **environment: str
) -> Written:
    folder = program.new_folder()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(rows)))
    files = ["--data", folder / "rows.jsonl", "--out", folder / "replies.jsonl"]
    report = program.json("generate", config, "--adapter", adapter, *files, "--max-new-tokens", tokens, **environment)
    return Written(report["tokens"], report["seconds"])


def steady_rate(write: Callable[[int], Written], tokens: int) -> float:
    """Greedy tokens a second. A reply of two tokens is taken off, and with it the prompts and a new process's first calls."""
    short = write(2)
    long = write(tokens)
    return (long.tokens - short.tokens) / (long.seconds - short.seconds)


def race_generation(program: Program, job: Job, rounds: int) -> Finding:
    config = write_job(program, job)
    adapter = train_adapter(program, config)
    base, tokenizer = peer.load_for(yaml.safe_load(config.read_text()), config.parent)
    model = peft.PeftModel.from_pretrained(base, adapter).to(program.device).eval()

    def write_in_peft(rows: int, tokens: int) -> Written:
        start = time.monotonic()
        texts = [peer.render(tokenizer, [{"role": "user", "content": prompt}], True) for prompt in prompts(rows)]
        ids = torch.tensor(tokenizer(texts, add_special_tokens=False).input_ids, device=program.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths).tolist()
        return Written(rows * tokens, time.monotonic() - start)

    is_met = True
    found = []
    for rows in [1, BATCH_ROWS]:
        # PyTorch loads its kernels in the first call.
        write_in_peft(rows, 2)
        ours = []
        ratios = []
        for _ in range(rounds):
            ours.append(steady_rate(partial(write_in_loradeck, program, config, adapter, rows), job.tokens))
            ratios.append(ours[-1] / steady_rate(partial(write_in_peft, rows), job.tokens))
        ratio = statistics.median(ratios)
        is_met &= program.device == "cpu" or ratio >= job.speed_target
        found.append(f"{ratio:.2f}× PEFT's speed in a batch of {rows} ({statistics.median(ours):.0f} tokens a second)")
    return Finding(is_met, ", ".join(found))


def race(program: Program, job: Job, rounds: int) -> Finding:
    run = race_generation if job.family == "generation" else race_training
    finding = run(program, job, rounds)
    return Finding(finding.is_well, finding.text + handicaps(job))
