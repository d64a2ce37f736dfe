#!/usr/bin/env python3
"""Export a mix in each format, and see that the real consumer gives loradeck's greedy text.

    consumers.py LORADECK

The mix is of two adapters on the demo's model, with a negative scale and a scale for some layers. It needs
requirements.txt, and llama.cpp's llama-completion on the PATH (`micromamba install -c conda-forge llama.cpp`).
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import peft

import llama_cpp
import peer
from demo import Demo

PROMPTS = [
    "um so the the parcel goes to uh Leeds no sorry York",
    "can you like tell me how how bread is made",
    "Write a short story about a lighthouse.",
]
TOKENS = 48


def main(binary: str, scratch: Path) -> bool:
    demo = Demo(binary, scratch / "demo")
    a = demo.train("a")
    b = demo.train("b", "lora.r=4", "lora.use_rslora=true", "lora.target_modules=[q_proj, k_proj, up_proj]", "seed=1")
    mix = [f"--adapter=a={a}", f"--adapter=b={b}", "--scale=a=0.7", "--scale=b=-0.4", "--scale=a:model.layers.2?.*=0.3"]
    for format_, out in {"peft": "peft", "merged": "merged", "gguf-adapter": "mix.gguf"}.items():
        demo.run("export", *mix, "--format", format_, "--out", scratch / out, "--dtype", "f32")
    llama_cpp.write_base(demo.model, scratch / "base.gguf", np.float32)

    base, tokenizer = peer.load_base(demo.model)
    adapted = peft.PeftModel.from_pretrained(base, scratch / "peft")
    merged = peer.load_base(scratch / "merged")
    all_agree = True
    for prompt in PROMPTS:
        ours = demo.run("generate", *mix, "--prompt", prompt, "--max-new-tokens", TOKENS)
        served, _ = llama_cpp.complete(scratch / "base.gguf", scratch / "mix.gguf", demo.templated(tokenizer, prompt), TOKENS)
        agree = {
            "PEFT": demo.greedy(adapted, tokenizer, prompt, TOKENS) == ours["token_ids"],
            "transformers": demo.greedy(*merged, prompt, TOKENS) == ours["token_ids"],
            "llama.cpp": served == ours["text"],
        }
        with adapted.disable_adapter():
            is_base = demo.greedy(adapted, tokenizer, prompt, TOKENS) == ours["token_ids"]
        print(repr(ours["text"]), "(the base says the same)" if is_base else "")
        print(*(f"  {name}: {'same' if same else 'DIFFERENT'}" for name, same in agree.items()))
        all_agree &= all(agree.values())
    return all_agree


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(sys.argv[1], Path(folder)) else 1)
