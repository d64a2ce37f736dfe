#!/usr/bin/env python3
"""Export a mix in each format, and see that the real consumer gives loradeck's token ids and greedy text.

    consumers.py LORADECK [MODEL]

The mix is of two adapters on MODEL, or on the demo's, with a negative scale and a scale for some layers. It needs
requirements.txt, and llama-server and ollama on the PATH (`micromamba install -c conda-forge llama.cpp ollama`).
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft

import peer
import servers
from demo import Demo

PROMPTS = [
    "um so the the parcel goes to uh Leeds no sorry York",
    "can you like tell me how how bread is made",
    "Write a short story about a lighthouse built in 1887, with 'café' and 日本語 in it.",
]
TOKENS = 48


def main(binary: str, model: str | None, scratch: Path) -> bool:
    demo = Demo(binary, scratch / "demo", model)
    a = demo.train("a")
    b = demo.train("b", "lora.r=4", "lora.use_rslora=true", "lora.target_modules=[q_proj, k_proj, o_proj]", "seed=1")
    mix = [f"--adapter=a={a}", f"--adapter=b={b}", "--scale=a=0.7", "--scale=b=-0.4", "--scale=a:model.layers.2?.*=0.3"]
    for format_, out in {"peft": "peft", "merged": "merged", "gguf-adapter": "adapter.gguf", "gguf": "mix.gguf"}.items():
        demo.run("export", *mix, "--format", format_, "--out", scratch / out, "--dtype", "f32")
    demo.run("export", *mix[:1], "--scale=a=0", "--format", "gguf", "--out", scratch / "base.gguf", "--quant", "f32")

    system, turns = {"role": "system", "content": demo.system_prompt}, [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    conversations = [*turns, [*turns[0], {"role": "assistant", "content": "To York."}, *turns[1]]]
    base, tokenizer = peer.load_base(demo.model)
    texts = [peer.render(tokenizer, [system, *messages], open_turn=True) for messages in conversations]
    prompts = [tokenizer(text, add_special_tokens=False).input_ids for text in texts]

    def ask(server: servers.Server, name: str, opening: list[Any]) -> list[tuple[str, int]]:
        """Each conversation's reply, and its prompt's length."""
        request = {"model": name, "temperature": 0, "max_tokens": TOKENS}
        replies = [server.call("/v1/chat/completions", request | {"messages": opening + messages}) for messages in conversations]
        return [(reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) for reply in replies]

    with servers.loradeck(binary, demo.folder, *mix) as server:
        ours, of_base = ask(server, "mix", []), ask(server, "base", [])
    for (text, _), (base_text, _) in zip(ours, of_base, strict=True):
        print(repr(text), "(the base says the same)" if text == base_text else "")
    ids = [demo.run("generate", *mix, "--prompt", prompt, "--max-new-tokens", TOKENS)["token_ids"] for prompt in PROMPTS]

    agree = {}
    for name, network in [("PEFT", peft.PeftModel.from_pretrained(base, scratch / "peft")), ("transformers", peer.load_base(scratch / "merged")[0])]:
        agree[name] = [demo.greedy(network, tokenizer, prompt, TOKENS) for prompt in PROMPTS] == ids
    with servers.llama_cpp(scratch / "base.gguf", "--ctx-size", 1024, "--lora", scratch / "adapter.gguf") as server:
        agree["llama.cpp, the adapter's text"] = ask(server, "mix", [system]) == ours
    with servers.llama_cpp(scratch / "mix.gguf", "--ctx-size", 1024) as server:
        agree["llama.cpp, the model's text"] = ask(server, "mix", [system]) == ours
        templated = [server.call("/apply-template", {"messages": [system, *messages]})["prompt"] for messages in conversations]
        agree["llama.cpp, the prompts' ids"] = [server.call("/tokenize", {"content": text, "add_special": True})["tokens"] for text in templated] == prompts
    with servers.ollama(scratch) as server:
        subprocess.run(["ollama", "create", "mix", "-f", scratch / "Modelfile"], env=server.environment, check=True, capture_output=True)
        agree["Ollama, the text"] = ask(server, "mix", []) == ours
        request = {"model": "mix", "stream": False, "options": {"temperature": 0, "num_predict": TOKENS}}
        contexts = [server.call("/api/generate", request | {"prompt": prompt})["context"] for prompt in PROMPTS]
        wanted = [prompt + [id_ for id_ in reply if id_ not in tokenizer.all_special_ids] for prompt, reply in zip(prompts, ids)]
        agree["Ollama, the prompts' and replies' ids"] = contexts == wanted
    for name, same in agree.items():
        print(f"{name}: {'same' if same else 'DIFFERENT'}")
    return all(agree.values())


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(sys.argv[1], (sys.argv[2:] or [None])[0], Path(folder)) else 1)
