#!/usr/bin/env python3
"""Measure how the workbench responds, from outside it, through a pseudo-terminal.

    latency.py LORADECK [demo] [views] [large] [results]

It trains the demo briefly in a temporary folder, so the model should be in the cache and the machine idle.
A time runs from the write of a key or file to the arrival of the output that shows its effect.
Needs what screen.py needs, and Linux.
"""

import json
import mmap
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from screen import Terminal

TINY = Path(__file__).resolve().parent.parent / "reference/cases/models/llama"
KEY_REPEAT = 1 / 30


def report(what: str, seconds: list[float]) -> None:
    ordered = sorted(1000 * value for value in seconds)
    high = f"p99 {ordered[len(ordered) * 99 // 100]:.1f}" if len(ordered) >= 100 else f"worst {ordered[-1]:.1f}"
    print(f"{what}: median {statistics.median(ordered):.1f} ms, {high} ms, of {len(ordered)}", flush=True)


def held_key(terminal: Terminal, keys: str, row: int | None = None, count: int = 300, repeats: int = 10) -> list[float]:
    """Each key changes the selection or the slider on `row`; other output does not count."""

    def shown() -> object:
        if row is not None:
            return re.findall(r"-?\d\.\d\d │", terminal.screen.display[row])[:1]
        return [line[1] for line in terminal.screen.display]

    times = []
    for index in range(count):
        before, start = shown(), time.monotonic()
        terminal.press(keys[index // repeats % len(keys)])
        while shown() == before and terminal.read(5):
            pass
        times.append(terminal.last_output - start)
        terminal.idle(start + KEY_REPEAT - time.monotonic())
    return times


def slider_to_loss(terminal: Terminal, rest: float) -> list[float]:
    times = []
    for key in "hhhhhllllllllllhhhhh":
        terminal.idle(rest)
        start = time.monotonic()
        terminal.press(key)
        terminal.wait("example: …")
        times.append(terminal.wait(lambda text: re.search(r"example: \d", text)) - start)
    return times


def cpu_seconds(pid: int) -> float:
    """Of a process and its children, which is the workbench and its worker."""
    children = [int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()]
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def traffic(terminal: Terminal, what: str, seconds: float) -> None:
    received, spent = terminal.received, cpu_seconds(terminal.pid)
    terminal.idle(seconds)
    share = (cpu_seconds(terminal.pid) - spent) / seconds
    print(f"{what}: {(terminal.received - received) / seconds:.0f} bytes/s, {100 * share:.2f}% CPU", flush=True)


def saves(terminal: Terminal, config: Path) -> None:
    for what, digits in [("a saved file shown", range(5)), ("the same by polling", range(5, 10))]:
        times = []
        for digit in digits:
            terminal.idle(0.37)
            text = re.sub(r"max_seq_length: \d+", f"max_seq_length: 20{digit}", config.read_text())
            if digit < 5:
                start = time.monotonic()
                config.write_text(text)
            else:
                # A write through a mapping sends no event, like one from another host.
                with config.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                    start = time.monotonic()
                    mapped[:] = text.encode()
                    times.append(terminal.wait(f" 20{digit} ") - start)
                continue
            times.append(terminal.wait(f" 20{digit} ") - start)
        report(what, times)


def demo(binary: str, folder: Path) -> None:
    subprocess.run([binary, "init", folder], check=True, capture_output=True)
    terminal = Terminal([binary], folder=str(folder))
    report("first frame", [terminal.wait("1 Train") - terminal.started])
    terminal.wait("● ready")
    terminal.press("7")
    saves(terminal, folder / "train.yaml")
    terminal.press("1t")
    terminal.wait("training 1/")
    traffic(terminal, "training, in the Train view", 10)
    terminal.press("2")
    terminal.wait(lambda text: re.search(r"example: \d", text))
    report("key to frame, held while training", held_key(terminal, "hl", 3))
    report("slider to the example's loss while training", slider_to_loss(terminal, 0.7))
    terminal.press("xy")
    terminal.wait("● stopped")
    report("slider to the example's loss, idle", slider_to_loss(terminal, 0.4))
    report("key to frame, idle", held_key(terminal, "hl", 3))
    # The sets' curves are computed first.
    spent = 0.0
    while cpu_seconds(terminal.pid) > spent + 0.5:
        spent = cpu_seconds(terminal.pid)
        terminal.idle(7)
    traffic(terminal, "idle", 10)
    terminal.press("q")


def views(binary: str, folder: Path) -> None:
    """Each view at 140 × 36 while the demo trains: a key that draws the whole of it, and one that acts in it."""
    subprocess.run([binary, "init", folder], check=True, capture_output=True)
    for rank in (4, 8):
        subprocess.run([binary, "train", folder, f"--set=lora.r={rank}", "--set=max_steps=2"], check=True, capture_output=True)
    terminal = Terminal([binary, "--set", "num_epochs=100"], 140, 36, str(folder))
    terminal.wait("● finished")
    terminal.press("t")
    terminal.wait("training 2/")
    terminal.press("8ium what time is it\r\x1b")
    terminal.idle(2)
    for number, name in enumerate("Train Mixer Graph Targets Data Runs Config Chat Results".split(), 1):
        times = []
        for _ in range(100):
            terminal.press("1" if number == 7 else "7")
            terminal.wait("[1 Train]" if number == 7 else "[7 Config]")
            terminal.idle(KEY_REPEAT)
            start = time.monotonic()
            terminal.press(str(number))
            times.append(terminal.wait(f"[{number} {name}]") - start)
            terminal.idle(KEY_REPEAT)
        report(f"key to frame, opening {name}", times)
        terminal.idle(3 if name == "Results" else 0.3)
        if name == "Chat":
            report("key to frame, a slider in Chat", held_key(terminal, "hl", 3, 200))
        elif name != "Train":
            report(f"key to frame, moving in {name}", held_key(terminal, "jk", count=200, repeats=1))
    terminal.press("xy")
    terminal.wait("● stopped")
    terminal.press("q")


def large(binary: str, folder: Path) -> None:
    """The trees of an 80-layer model, which need no weights, and runs of very different lengths."""
    shutil.copytree(TINY, folder / "model")
    (folder / "train.yaml").write_text(f"base_model: ./model\ndata_dir: {TINY}/../../data/pairs\nmax_steps: 1\n")
    subprocess.run([binary, "train", folder, "--run-dir", folder / "runs/first"], check=True, capture_output=True)
    for steps in (100, 1_000_000):
        rows = (f'{{"step":{n},"loss":{2 + (n * 7919 % 97) / 97},"grad_norm":1,"learning_rate":1e-4}}\n' for n in range(1, steps + 1))
        (folder / "runs/first/metrics.jsonl").write_text("".join(rows))
        terminal = Terminal([binary], folder=str(folder))
        report(f"a run of {steps} steps, read and first charted", [terminal.wait("─ train") - terminal.started])
        times = []
        for _ in range(100):
            terminal.idle(0.01)
            start = time.monotonic()
            terminal.press("\x0c")
            terminal.read(5)
            times.append(terminal.last_output - start)
        report(f"a run of {steps} steps, drawn again", times)
        terminal.press("q")

    for number in range(499):
        shutil.copytree(folder / "runs/first", folder / f"runs/{number}", ignore=lambda _, names: set(names) - {"run.json"})
    (folder / "runs/first/metrics.jsonl").write_text("")
    config = json.loads((TINY / "config.json").read_text()) | {"num_hidden_layers": 80}
    (folder / "deep").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, folder / "deep")
    (folder / "deep/config.json").write_text(json.dumps(config))
    (folder / "mix.yaml").write_text("adapters: {}")
    terminal = Terminal([binary, ".", "--model", "deep"], folder=str(folder))
    terminal.wait("1 Train")
    terminal.idle(1)
    start = time.monotonic()
    terminal.press("6")
    report("the Runs view with 500 runs", [terminal.wait("500 runs") - start])
    for keys, name in [("3", "graph"), ("4/proj\r", "targets, all unfolded")]:
        terminal.press(keys)
        terminal.wait("q_proj")
        terminal.idle(0.3)
        report(f"key to frame, in 80 layers' {name}", held_key(terminal, "jk", count=200))
    terminal.press("q")


def results(binary: str, folder: Path) -> None:
    """The Results view on 100,000 rows of the tiny model, both while they are computed and afterwards."""
    rows = (json.dumps({"prompt": f"Ticket {row}", "completion": "abcde"[row % 5]}) + "\n" for row in range(100_000))
    (folder / "rows.jsonl").write_text("".join(rows))
    (folder / "train.yaml").write_text(f"base_model: {TINY}\ndata_dir: rows.jsonl\ntrain_rows: 64\nval_share: 0.001\n")
    subprocess.run([binary, "train", folder], check=True, capture_output=True)
    terminal = Terminal([binary, ".", "--set", "eval_sets.all=rows.jsonl"], folder=str(folder))
    terminal.wait("1 Train")
    terminal.press("9")
    terminal.wait("[val]")
    terminal.press("]")
    terminal.wait("of 100000 rows so far")

    def scroll(when: str) -> None:
        def selected() -> list[str]:
            return [line[1:8] for line in terminal.screen.display if line[1] == "▌" and "…" not in line[1:8]]

        for what, keys in [("a row down", ["j"]), ("ten rows down", ["\x1b[6~"]), ("a jump to either end", ["G", "g"])]:
            times = []
            for index in range(300):
                before, start = selected(), time.monotonic()
                terminal.press(keys[index % len(keys)])
                while selected() in (before, []) and terminal.read(5):
                    pass
                times.append(terminal.last_output - start)
                terminal.idle(start + KEY_REPEAT - time.monotonic())
            report(f"100,000 results, {when}: {what}", times)

    scroll("being computed")
    while "so far" in "".join(terminal.screen.display):
        terminal.idle(1)
    # Until now, a sorted list would have moved under the cursor, and hidden the effect of a key.
    terminal.press("s")
    terminal.idle(1)
    scroll("complete and sorted")
    terminal.press("q")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for part in (part for part in (demo, views, large, results) if part.__name__ in sys.argv[2:] or not sys.argv[2:]):
        with tempfile.TemporaryDirectory() as scratch:
            part(str(Path(sys.argv[1]).resolve()), Path(scratch))
