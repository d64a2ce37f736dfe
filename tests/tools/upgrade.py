#!/usr/bin/env python3
"""Hold a new binary to everything that an earlier release offered and stored.

    upgrade.py OLD_LORADECK NEW_LORADECK

The old binary writes runs of each sort, a sweep and a mix, on a tiny model. The new one must have its flags, config keys and
JSON fields, and must open and resume those files to the old one's numbers. Needs what screen.py needs.
"""

import json
import math
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from screen import Terminal

FIXTURE = Path(__file__).resolve().parent.parent / "format-1"
TOLERANCE = 2e-4
STEPS = 120
CONFIG = f"""\
base_model: ../model
data_dir: ../rows.jsonl
system_prompt: Tidy.
lora: {{r: 2, alpha: 4, dropout: 0.1}}
learning_rate: 5.0e-4
bf16: false
train_batch_size: 2
max_steps: {STEPS}
eval_steps: 20
save_steps: 20
"""
SORTS = {"plain": [], "dora": ["--set", "lora.use_dora=true"], "q4": ["--set", "quantize=q4"], "graph": []}
# These fields differ between two runs of one binary, or are wording.
UNSTABLE = {"seconds", "started", "free_memory", "difference", "max_logit_difference",
            "warnings", "serve", "script", "pid", "version"}


def differences(old: object, new: object, path: str = "") -> Iterator[str]:
    """What `new` lacks of `old`, or has with another value. It may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key not in new:
                yield f"{path}.{key} is gone"
            elif key not in UNSTABLE:
                yield from differences(old[key], new[key], f"{path}.{key}")
    elif ".memory." in path:
        return  # An estimate follows the kernels.
    elif path.endswith(".checks"):
        yield from ({f"{row['kernel']} is gone" for row in old} - {f"{row['kernel']} is gone" for row in new})
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(old, float) and isinstance(new, int | float):
        if not math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=1e-6):
            yield f"{path} was {old}, and is {new}"
    elif old != new:
        yield f"{path} was {str(old)[:100]}, and is {str(new)[:100]}"


class Trial:
    def __init__(self, old: str, new: str, scratch: Path) -> None:
        self.old, self.new = old, new
        self.folder, self.backup = scratch / "project", scratch / "backup"
        self.failures = 0
        shutil.copytree(FIXTURE / "model", self.folder / "model")
        lines = (FIXTURE / "seed.txt").read_text().splitlines()
        rows = [json.dumps({"prompt": f"um {line.lower()} {n}", "completion": line}) + "\n" for n in range(3) for line in lines]
        (self.folder / "rows.jsonl").write_text("".join(rows))
        (self.folder / "other.jsonl").write_text("".join(row.replace("um ", "er ") for row in rows[:20]))
        for sort in SORTS:
            (self.folder / sort).mkdir()
            (self.folder / sort / "train.yaml").write_text(CONFIG)
        shutil.copy(FIXTURE / "variants/graph/graph.yaml", self.folder / "graph")

    def report(self, what: str, faults: list[str]) -> None:
        self.failures += bool(faults)
        print("FAIL" if faults else "ok  ", what, *(f"\n       {fault}" for fault in faults[:8]), flush=True)

    def output(self, binary: str, *words: str) -> str:
        done = subprocess.run([binary, *words], cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{binary} {' '.join(words)} failed:\n{done.stderr}")
        return done.stdout

    def metrics(self, run: Path) -> list[dict[str, object]]:
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    def same_result(self, command: str, runs: str = "") -> None:
        """Runs a command with each binary on the same files, and compares the JSON and the metrics of `runs`."""
        shutil.copytree(self.folder, self.backup, symlinks=True)
        results = []
        for binary in (self.old, self.new):
            result = json.loads(self.output(binary, *command.split(), "--json"))
            metrics = [self.metrics(run) for run in sorted(self.folder.glob(runs))] if runs else []
            # A run that the new binary begins also evaluates before its first step.
            results.append({"result": result, "metrics": [[row for row in rows if row["step"]] for rows in metrics]})
            shutil.rmtree(self.folder)
            shutil.copytree(self.backup, self.folder, symlinks=True)
        shutil.rmtree(self.backup)
        self.report(command, list(differences(*results)))

    def interrupt(self, words: list[str], runs: str) -> None:
        """Starts the old binary, and stops it when a run that matches `runs` has done some steps."""
        process = subprocess.Popen([self.old, *words], cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while not any(file.read_text().count("\n") > 25 for file in self.folder.glob(f"{runs}/metrics.jsonl")):
            assert process.poll() is None, f"{words} ended before it was stopped"
            time.sleep(0.002)
        process.send_signal(signal.SIGTERM)
        process.wait()
        assert [json.loads(file.read_text())["status"] for file in self.folder.glob(f"{runs}/run.json")] == ["stopped"]

    def flags(self) -> None:
        commands = re.findall(r"^  ([a-z]+)  ", self.output(self.old, "--help").split("Arguments:")[0], re.MULTILINE)
        for command in [[], *([name] for name in commands if name != "help")]:
            old, new = (set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", self.output(binary, *command, "--help"), re.MULTILINE))
                        for binary in (self.old, self.new))
            self.report(f"the {len(old)} flags of {' '.join(['loradeck', *command])}", sorted(old - new))

    def config_keys(self) -> None:
        def names(schema: object) -> set[str]:
            """Every key, and every word that a key can take."""
            if isinstance(schema, list):
                return set().union(*map(names, schema))
            if not isinstance(schema, dict):
                return set()
            own = [*schema.get("properties", []), *schema.get("enum", []), schema.get("const")]
            return {name for name in own if isinstance(name, str)} | names(list(schema.values()))

        for file in ("train", "data", "inject", "graph", "mix"):
            old, new = (names(json.loads(self.output(binary, "schema", file))) for binary in (self.old, self.new))
            self.report(f"the {len(old)} keys and values of {file}.yaml", sorted(old - new))

    def runs(self) -> None:
        for sort, settings in SORTS.items():
            self.output(self.old, "train", sort, "--run-dir", f"{sort}/runs/finished", *settings)
            self.interrupt(["train", sort, "--run-dir", f"{sort}/runs/stopped", *settings], f"{sort}/runs/stopped")
            self.same_result(f"runs {sort}")
            self.same_result(f"resume {sort}/runs/stopped", f"{sort}/runs/stopped")
            self.same_result(f"resume {sort}/runs/finished --set max_steps={STEPS + 20}", f"{sort}/runs/finished")
            self.same_result(f"eval {sort} --adapter {sort}/runs/finished --data other.jsonl --generate {' '.join(settings)}")

    def sweep(self) -> None:
        command = "sweep plain --grid lora.r=2,4"
        self.interrupt(command.split(), "plain/runs/sweep-*/lora.r=4")
        self.same_result(command, "plain/runs/sweep-*/lora.r=*")

    def mix(self) -> None:
        adapters = "--adapter a=plain/runs/finished --adapter b=dora/runs/finished"
        self.output(self.old, *f"tune plain {adapters} --layers=2 --rows 4 --save".split())
        for command in ("eval plain --data other.jsonl", "generate plain --prompt hello --max-new-tokens 12", "targets plain",
                        "export plain --format merged --out merged", "tune plain --adapter plain/runs/finished --data other.jsonl --rows 4", "graph plain",
                        "graph graph", "export plain --adapter plain/runs/finished --format peft --out lora", "stop plain/runs/stopped",
                        "init demo --model model", "doctor"):
            self.same_result(command)

    def checks(self) -> None:
        shutil.copytree(FIXTURE, self.folder / "seeded", ignore=shutil.ignore_patterns("runs", "variants", "mix.yaml"))
        for command in ("prepare seeded", "check seeded", "train seeded --run-dir fresh"):
            self.same_result(command, "fresh")

    def workbench(self) -> None:
        (self.folder / "mine.yaml").write_text('inherits: dark\nstyles: {brand: {fg: "#123456"}}\n')
        screens = []
        for binary in (self.old, self.new):
            terminal = Terminal([binary, "plain", "--theme", "mine.yaml"], 140, 36, str(self.folder))
            terminal.wait("1 Train")
            terminal.press("2")
            terminal.wait("by projection")
            terminal.idle(1)
            sliders = re.findall(r"^│.[▾▸] (\w+) .*? (-?\d+\.\d\d) │", terminal.text(), re.MULTILINE)
            screens.append({"colour": terminal.screen.buffer[0][2].fg, "sliders": [own for own in sliders if own[0] in "ab"]})
            terminal.press("6")
            terminal.wait(lambda text: text.count(f"{STEPS}/{STEPS}") >= 2 and "stopped" in text)
            terminal.press("q")
        assert screens[0]["colour"] == "123456" and len(screens[0]["sliders"]) == 2, screens
        self.report("the workbench, with the theme, the mix and the runs", list(differences(*screens)))


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(*(str(Path(binary).resolve()) for binary in sys.argv[1:]), Path(scratch))
        for part in (trial.flags, trial.config_keys, trial.runs, trial.sweep, trial.mix, trial.checks, trial.workbench):
            part()
    sys.exit(bool(trial.failures))


if __name__ == "__main__":
    main()
