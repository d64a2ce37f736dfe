"""The trials of right results."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from .program import ROOT, TESTS, Program
from .table import Finding

# This is on the path once `program` has been imported.
import race  # isort: skip

REFERENCE = TESTS / "reference"
FIRST_START_SECONDS = 2.0


def doctor(program: Program) -> Finding:
    found = program.json("doctor")
    wrong = [f"{check['kernel']} in {check['dtype']}" for check in found["checks"] if not check["ok"]]
    wrong += [f"fused {check['kernel']} in {check['dtype']}" for check in found["fused"] if not check["ok"]]
    card = f"{found['gpu']['name']}, driver {found['driver']}" if found["gpu"] else found["device"]
    count = len(found["checks"]) + len(found["fused"])
    return Finding(found["ok"], f"{card}; {count} checks, wrong: {', '.join(wrong) or 'none'}")


@dataclass
class Trained:
    # The largest relative gap from PEFT's losses in f32.
    gap: float
    # `kernels` in run.json.
    kernels: dict[str, Any]


def train_reference_llama(program: Program, *settings: str, **environment: str) -> Trained:
    cases = json.loads((REFERENCE / "cases/cases.json").read_text())
    case = next(case for case in cases if case["name"] == "llama/train")
    run = program.new_folder() / "run"
    flags = [f"--set={setting}" for setting in settings]
    program.json("train", REFERENCE / "cases" / case["config"], *flags, "--run-dir", run, **environment)
    pairs = zip(race.losses(run / "metrics.jsonl"), case["steps"], strict=True)
    gap = max(abs(loss / step["loss"] - 1) for loss, step in pairs)
    return Trained(gap, json.loads((run / "run.json").read_text())["kernels"])


def first_start(program: Program) -> Finding:
    """Two starts with caches of their own. Only the first checks the kernels, and waits for the driver's compiler."""
    caches = {"XDG_CACHE_HOME": str(program.new_folder()), "CUDA_CACHE_PATH": str(program.new_folder())}
    seconds = []
    for _ in range(2):
        start = time.monotonic()
        train_reference_llama(program, **caches)
        seconds.append(time.monotonic() - start)
    extra = seconds[0] - seconds[1]
    found = f"it takes {extra:.2f} s longer than the second's {seconds[1]:.2f} s (at most {FIRST_START_SECONDS})"
    return Finding(extra <= FIRST_START_SECONDS, found)


def fallback(program: Program) -> Finding:
    """With nvcc, a wrong rope is planted. Without it, the kernels' folder is empty, so none of them loads."""
    folder = program.new_folder() / "kernels"
    has_nvcc = bool(shutil.which("nvcc"))
    if has_nvcc:
        shutil.copytree(ROOT / "src/ops/kernels", folder)
        source = (folder / "rope.cuh").read_text()
        (folder / "rope.cuh").write_text(source.replace("x1[i] * c[i] - x2[i]", "x1[i] * c[i] + x2[i]"))
        flags = ["--fatbin", "-std=c++17", "-arch=native", "--split-compile=0", "-Icard", "-DELEMENT=f32"]
        subprocess.run(["nvcc", *flags, "module.cu", "-o", "f32.fatbin"], cwd=folder, check=True)
    trained = train_reference_llama(program, "bf16=false", LORADECK_KERNEL_DIR=str(folder))
    composed = trained.kernels["composed"]
    is_replaced = composed == ["rope"] if has_nvcc else not trained.kernels["fused"]
    found = f"{len(composed)} replaced; losses within {trained.gap:.1e} of PEFT's"
    return Finding(is_replaced and trained.gap < 1e-4, found)


def reference(program: Program, folder: str) -> Finding:
    """A case spends its time opening the card, so the groups run side by side."""
    cases = REFERENCE / folder
    names = [case["name"] for case in json.loads((cases / "cases.json").read_text())]

    def check(group: str) -> str:
        command = [sys.executable, REFERENCE / "check", program.binary, group, "--device", program.device]
        return subprocess.run([*command, "--cases", cases], capture_output=True, text=True, check=False).stdout

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        said = "".join(pool.map(check, {name.partition("/")[0] + "/" for name in names}))
    agree = sum(map(int, re.findall(r"(\d+) of \d+ cases agree", said)))
    if agree < len(names):
        print(said, file=sys.stderr, flush=True)
    return Finding(agree == len(names), f"{agree} of {len(names)} agree")


def sixteen_bits(program: Program, precision: str, tolerance: float) -> Finding:
    # A CPU computes in 16 bits only with the composed kernels.
    environment = {"LORADECK_KERNELS": "portable"} if program.device == "cpu" else {}
    trained = train_reference_llama(program, f"{precision}=true", **environment)
    kernels = trained.kernels
    is_fused = program.device == "cpu" or (kernels["backend"] == "fused" and not kernels["composed"])
    found = f"losses within {trained.gap:.1e} of PEFT's in f32 (at most {tolerance})"
    return Finding(trained.gap < tolerance and is_fused, f"{found}, with {len(kernels['fused'])} fused kernels")


def whole_job(program: Program, model: str) -> Finding:
    """Teaches a tiny model one reply, in the device's own precision, and uses that adapter in every way."""
    prompt = "which fruit is green"
    reply = "the lime is green"
    folder = program.new_folder()
    rows = folder / "train.jsonl"
    rows.write_text((json.dumps({"prompt": prompt, "completion": reply}) + "\n") * 4)
    lora = {"r": 16, "alpha": 32, "target_modules": "all-linear"}
    config = {
        "base_model": str(REFERENCE / model),
        "data_dir": ".",
        "val_rows": 0,
        "max_steps": 150,
        "learning_rate": 5e-3,
        "lora": lora,
    }
    (folder / "train.yaml").write_text(json.dumps(config))
    program.json("train", folder, "--run-dir", folder / "run")
    adapter = ["--adapter", f"a={folder / 'run/adapter'}"]

    def loss(*flags: object) -> float:
        return program.json("eval", *flags, "--data", rows)["loss"]

    base, half, whole = (loss(folder, *adapter, "--scale", f"a={scale}") for scale in [0, 0.5, 1])
    written = program.json("generate", folder, *adapter, "--prompt", prompt, "--max-new-tokens", 32)["text"]
    program.json("export", folder, *adapter, "--scale", "a=0.5", "--format", "merged", "--out", folder / "merged")
    merged = loss("--model", folder / "merged")
    is_well = base > half > whole and written.strip() == reply and math.isclose(merged, half, rel_tol=0.03)
    found = f"the loss is {base:.3f}, {half:.3f} and {whole:.3f} along the slider, and {merged:.3f} merged at 0.5"
    return Finding(is_well, f"{found}; it replies {written!r}")


def sanitizer(program: Program, tool: str) -> Finding:
    """A start with an empty cache checks every fused kernel, on awkward shapes. Only those kernels are watched."""
    command = [shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer", "--tool", tool]
    command += ["--kernel-name", "kns=loradeck_", "--error-exitcode", "9", "--print-limit", "5"]
    command += [program.binary, "generate", "--model", REFERENCE / "cases/models/llama", "--prompt", "hello"]
    command += ["--max-new-tokens", "2", "--device", "cuda"]

    def watch(precision: str) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"XDG_CACHE_HOME": str(program.new_folder())}
        return subprocess.run(
            [*command, "--set", precision], capture_output=True, text=True, env=environment, check=False
        )

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(watch, ["bf16=true", "bf16=false"]))
    summaries = []
    for done in runs:
        if done.returncode:
            print(done.stdout[-3000:], done.stderr[-1000:], file=sys.stderr, flush=True)
        summaries += re.findall(r"SUMMARY: (.*)", done.stdout)[:1] or ["no summary"]
    return Finding(not any(done.returncode for done in runs), f"bf16: {summaries[0]}; f32: {summaries[1]}")
