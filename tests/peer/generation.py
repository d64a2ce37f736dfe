#!/usr/bin/env python3
"""Time greedy generation with an adapter in loradeck, PEFT and llama.cpp, in turn. It needs what consumers.py needs.

    generation.py LORADECK

A rate is the new tokens over the time for the prompt and for them. Loading is left out. loradeck and PEFT also get
a batch of different prompts.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch

import peer
import servers
from demo import Demo

PROMPT = "Write a long story about a lighthouse."
SUBJECTS = "lighthouse farm ship fox robot king river storm baker garden train violin desert dragon teacher bridge".split()
TOKENS = 128
ROUNDS = 5


def main(binary: str, scratch: Path) -> None:
    demo = Demo(binary, scratch / "demo")
    # Too weak to make the replies short. Its cost is that of any adapter on every linear layer.
    adapter = demo.train("a", "max_steps=2", "learning_rate=1e-6")
    demo.run("export", "--adapter", adapter, "--format", "gguf-adapter", "--out", scratch / "a.gguf")
    demo.run("export", "--adapter", f"a={adapter}", "--scale", "a=0", "--format", "gguf", "--quant", "f16", "--out", scratch / "base.gguf")
    prompts = [PROMPT.replace("lighthouse", subject) for subject in SUBJECTS]
    (scratch / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    base, tokenizer = peer.load_base(demo.model)
    adapted = peft.PeftModel.from_pretrained(base, adapter)

    def in_loradeck() -> tuple[int, float]:
        reply = demo.run("generate", "--adapter", adapter, "--prompt", PROMPT, "--max-new-tokens", TOKENS)
        return len(reply["token_ids"]), reply["seconds"]

    def in_peft() -> tuple[int, float]:
        start = time.monotonic()
        return len(demo.greedy(adapted, tokenizer, PROMPT, TOKENS)), time.monotonic() - start

    def in_llama_cpp() -> tuple[int, float]:
        threads = len(os.sched_getaffinity(0))
        with servers.llama_cpp(scratch / "base.gguf", "--lora", scratch / "a.gguf", "--threads", threads, "--ctx-size", 1024, is_exact=False) as server:
            request = {"prompt": demo.templated(tokenizer, PROMPT), "n_predict": TOKENS, "temperature": 0}
            timings = server.call("/completion", request)["timings"]
        return timings["predicted_n"], (timings["prompt_ms"] + timings["predicted_ms"]) / 1000

    def batch_in_loradeck() -> tuple[int, float]:
        (scratch / "replies.jsonl").unlink(missing_ok=True)
        arguments = ["--data", scratch / "rows.jsonl", "--out", scratch / "replies.jsonl", "--max-new-tokens", TOKENS]
        report = demo.run("generate", "--adapter", adapter, *arguments)
        return report["tokens"], report["seconds"]

    @torch.no_grad()
    def batch_in_peft() -> tuple[int, float]:
        start, texts = time.monotonic(), [demo.templated(tokenizer, prompt) for prompt in prompts]
        inputs = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
        replies = adapted.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :].tolist()
        ends = [reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else len(reply) for reply in replies]
        return sum(ends), time.monotonic() - start

    programs = {"loradeck": in_loradeck, "PEFT": in_peft, "llama.cpp": in_llama_cpp}
    programs |= {"loradeck, batch": batch_in_loradeck, "PEFT, batch": batch_in_peft}
    rounds = [{name: program() for name, program in programs.items()} for _ in range(ROUNDS)]
    rates = {name: [tokens / seconds for tokens, seconds in (laps[name] for laps in rounds)] for name in programs}
    for name, own in rates.items():
        one, batch = (statistics.median(a / b for a, b in zip(rates[ours], own, strict=True)) for ours in ["loradeck", "loradeck, batch"])
        print(f"{name:16}{rounds[0][name][0]:5} tokens{statistics.median(own):7.1f} a second; loradeck is {one:.2f}× as fast, and its batch {batch:.2f}×")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
