#!/usr/bin/env python3
"""What settings and sizes cost on the race's two jobs: time, memory against the estimate, and eval loss.

    costs.py LORADECK --data DIR [memory|length|rows|ranks …]

DIR is as for race.py, with a val.jsonl too. `ranks` needs a build with MPI.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import race


@dataclass
class Bench:
    binary: str
    data: Path
    scratch: Path

    def rows(self, rows: list[dict[str, str]]) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(folder)

    def pairs(self) -> list[dict[str, str]]:
        return [json.loads(line) for line in (self.data / "train.jsonl").read_text().splitlines()]

    def measure(self, label: str, job: str, launcher: Sequence[str] = (), **settings: Any) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        config = race.JOBS[job](folder, self.data)
        config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | settings))
        estimate = json.loads(subprocess.check_output([self.binary, "check", config, "--json"]))["memory"]["peak"] / 2**20
        lap = race.lap([*launcher, self.binary], config, folder / "run", on_gpu=False)
        last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
        line = f"{job:6}{label:30}{lap.step_s:6.2f} s a step{lap.peak_mb:6.0f} MiB, estimated {estimate / lap.peak_mb - 1:+4.0%}"
        print(line, f"eval loss {last['eval_loss']:.4f}" if "eval_loss" in last else "", flush=True)

    def memory(self) -> None:
        for job, shared in [("chat", dict(val_rows=100)), ("dense", dict(max_steps=8))]:
            self.measure("as it is", job, **shared)
            self.measure("gradient_checkpointing", job, gradient_checkpointing=True, **shared)
            self.measure("q8", job, quantize="q8", **shared)
            self.measure("q4", job, quantize="q4", **shared)

    def length(self) -> None:
        text = " ".join(row["completion"] for row in self.pairs()[:400])
        for tokens in [512, 1024, 2048]:
            settings = dict(data_dir=self.rows([{"text": text}] * 6), max_seq_length=tokens, train_batch_size=1)
            self.measure(f"one row of {tokens} tokens", "dense", **settings)

    def rows_in_all(self) -> None:
        for times in [1, 10, 1000]:
            rows = self.pairs()[:128] * times
            self.measure(f"{len(rows)} rows", "chat", data_dir=self.rows(rows), train_rows=None, max_steps=16)

    def ranks(self) -> None:
        for count in "121212":
            launcher = ["env", "RAYON_NUM_THREADS=1", "mpirun", "--use-hwthread-cpus", "-n", count]
            self.measure(f"{count} × one thread", "dense", launcher, max_steps=8)


if __name__ == "__main__":
    parts = {"memory": Bench.memory, "length": Bench.length, "rows": Bench.rows_in_all, "ranks": Bench.ranks}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loradeck")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            parts[part](Bench(options.loradeck, options.data, Path(scratch)))
