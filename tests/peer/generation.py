#!/usr/bin/env python3
"""Time greedy generation with an adapter in loradeck, PEFT and llama.cpp, in turn. It needs what consumers.py needs.

    generation.py LORADECK

A rate is the new tokens over the time for the prompt and for them. Loading is left out.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peft

import llama_cpp
import peer
from demo import Demo

PROMPT = "Write a long story about a lighthouse."
TOKENS = 128
ROUNDS = 5


def main(binary: str, scratch: Path) -> None:
    demo = Demo(binary, scratch / "demo")
    # Too weak to make the replies short. Its cost is that of any adapter on every linear layer.
    adapter = demo.train("a", "max_steps=2", "learning_rate=1e-6")
    demo.run("export", "--adapter", adapter, "--format", "gguf-adapter", "--out", scratch / "a.gguf")
    llama_cpp.write_base(demo.model, scratch / "base.gguf", np.float16)
    base, tokenizer = peer.load_base(demo.model)
    adapted = peft.PeftModel.from_pretrained(base, adapter)

    def in_loradeck() -> tuple[int, float]:
        reply = demo.run("generate", "--adapter", adapter, "--prompt", PROMPT, "--max-new-tokens", TOKENS)
        return len(reply["token_ids"]), reply["seconds"]

    def in_peft() -> tuple[int, float]:
        start = time.monotonic()
        return len(demo.greedy(adapted, tokenizer, PROMPT, TOKENS)), time.monotonic() - start

    def in_llama_cpp() -> tuple[int, float]:
        prompt, threads = demo.templated(tokenizer, PROMPT), len(os.sched_getaffinity(0))
        _, log = llama_cpp.complete(scratch / "base.gguf", scratch / "a.gguf", prompt, TOKENS, "--threads", str(threads))
        (reading, _), (writing, runs) = re.findall(r"eval time = +([\d.]+) ms / +(\d+)", log)
        return int(runs) + 1, (float(reading) + float(writing)) / 1000

    programs = {"loradeck": in_loradeck, "PEFT": in_peft, "llama.cpp": in_llama_cpp}
    rounds = [{name: program() for name, program in programs.items()} for _ in range(ROUNDS)]
    rates = {name: [tokens / seconds for tokens, seconds in (laps[name] for laps in rounds)] for name in programs}
    for name, own in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(rates["loradeck"], own, strict=True))
        print(f"{name:10}{rounds[0][name][0]:4} tokens{statistics.median(own):7.1f} a second; loradeck is {ratio:.2f}× as fast")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
