#!/usr/bin/env python3
"""Time greedy generation with an adapter in loradeck and in a llama.cpp that is built for this processor, in turn.

    generation.py LORADECK [--weights 16-bit q8 q4] [--rows N…] [--rounds N] [--model NAME]

It needs requirements.txt and llama-cpp-python, which pip compiles for this processor in several minutes.

A rate is the new tokens over the time for the prompts and for them. Loading is left out. llama.cpp runs with and
without its flash attention, and the faster counts. For one row it also gives the share of the memory's bandwidth that
loradeck reaches, if a token reads each weight once.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy
import safetensors
import transformers

import llama_peer
from demo import Demo

KINDS = ["story", "fairy tale", "mystery", "adventure story"]
SUBJECTS = "lighthouse farm ship fox robot king river storm baker garden train violin desert dragon teacher bridge"
PROMPTS = [f"Write a long {kind} about a {subject}." for kind in KINDS for subject in SUBJECTS.split()]
TOKENS = 128
# The bytes of each value of a layer's weights.
WEIGHT_BYTES = {"16-bit": 2, "q8": 34 / 32, "q4": 20 / 32}


def bandwidth() -> float:
    """The most bytes in a second that all cores read from a matrix that no cache holds, in a product by BLAS."""
    # A virtual machine's host may merge pages that are equal.
    values = numpy.random.default_rng(0).random(1 << 28, numpy.float32)
    times = []
    for width in [1 << 10, 1 << 12, 1 << 14, 1 << 16] * 10:
        vector = values[:width].copy()
        start = time.monotonic()
        values.reshape(-1, width) @ vector
        times.append(time.monotonic() - start)
    return values.nbytes / min(times)


class Race:
    """An adapter on every linear layer, with its base as GGUF files."""

    def __init__(self, binary: str, model: str | None, scratch: Path) -> None:
        self.scratch = scratch
        self.demo = Demo(binary, scratch / "demo", model)
        self.demo.system_prompt = "You are a storyteller."
        # It is too weak to make the replies short.
        settings = ["max_steps=2", "learning_rate=1e-6", f"system_prompt={self.demo.system_prompt}"]
        self.adapter = self.demo.train("a", *settings)
        self.demo.run("export", "--adapter", self.adapter, "--format", "gguf-adapter", "--out", scratch / "a.gguf")
        base = ["--adapter", f"a={self.adapter}", "--scale", "a=0", "--format", "gguf", "--quant", "f16"]
        self.demo.run("export", *base, "--out", scratch / "16-bit.gguf")
        for name in llama_peer.FILE_TYPES:
            llama_peer.quantize(scratch / "16-bit.gguf", scratch / f"{name}.gguf", name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.demo.model)

    def bytes_in_a_token(self, weights: str) -> float:
        """For a model whose head is its embedding, which stays in 16 bits."""
        total = (self.adapter / "adapter_model.safetensors").stat().st_size
        with safetensors.safe_open(self.demo.model / "model.safetensors", "numpy") as file:
            for name in file.offset_keys():
                value_bytes = WEIGHT_BYTES[weights] if ".layers." in name else 2
                total += value_bytes * numpy.prod(file.get_slice(name).get_shape())
        return total

    def loradeck(self, weights: str, prompts: list[str]) -> float:
        rows = self.scratch / "rows.jsonl"
        replies = self.scratch / "replies.jsonl"
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        replies.unlink(missing_ok=True)
        arguments = ["--adapter", self.adapter, "--data", rows, "--out", replies, "--max-new-tokens", TOKENS]
        arguments.append(f"--set=system_prompt={self.demo.system_prompt}")
        if weights != "16-bit":
            arguments.append(f"--set=quantize={weights}")
        report = self.demo.run("generate", *arguments)
        return report["tokens"] / report["seconds"]

    def llama_cpp(self, weights: str, prompts: list[str], has_flash_attention: bool) -> float:
        texts = [self.demo.templated(self.tokenizer, prompt) for prompt in prompts]
        ids = self.tokenizer(texts, add_special_tokens=False).input_ids
        model = self.scratch / f"{weights}.gguf"
        generator = llama_peer.Generator(model, self.scratch / "a.gguf", len(prompts), has_flash_attention)
        # Its weights are mapped from their file, and the first pass faults them in.
        generator.generate(ids[:1], 1)
        start = time.monotonic()
        tokens = generator.generate(ids, TOKENS)
        seconds = time.monotonic() - start
        generator.close()
        return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loradeck")
    parser.add_argument("--weights", nargs="+", choices=WEIGHT_BYTES, default=list(WEIGHT_BYTES))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        race = Race(options.loradeck, options.model, Path(folder))
        peak = bandwidth()
        print(f"memory is read at {peak / 1e9:.1f} GB a second")
        for rows in options.rows:
            for weights in options.weights:
                ours = []
                theirs = []
                for _ in range(options.rounds):
                    ours.append(race.loradeck(weights, PROMPTS[:rows]))
                    theirs.append(max(race.llama_cpp(weights, PROMPTS[:rows], flash) for flash in [False, True]))
                rate = statistics.median(ours)
                ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
                line = f"{rows:3} rows, {weights:6} loradeck {rate:6.1f}, llama.cpp {statistics.median(theirs):6.1f}"
                line += f" tokens a second: {ratio:.2f}×"
                if rows == 1:
                    line += f", and {rate * race.bytes_in_a_token(weights) / peak:.0%} of the bandwidth"
                print(line, flush=True)


if __name__ == "__main__":
    main()
