#!/usr/bin/env python3
"""Export each tiny model of tests/reference, with an adapter merged, as GGUF, and compare llama.cpp with loradeck.

    gguf_families.py LORADECK [MODEL ...]

It compares a text's token ids, and at each of its positions the likeliest token's log-probability, in f32. It also has
llama.cpp run the other types, and transformers score the f32 file of the Llama. It needs what consumers.py needs.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import peer
import servers

REFERENCE = Path(__file__).resolve().parents[1] / "reference"
ROWS = REFERENCE / "cases/data/pairs/train.jsonl"
PROMPT = "The night train to Lisbon leaves at 9:45, so please send the report before then, and call me if it is late."
# ggml reads GELU from a table of 16-bit values, and Gemma and GPT-2 use that.
TOLERANCE = 0.005

# Some tiny models have settings that no published one has, and that llama.cpp lacks. They are compared with these changes.
# The `rope_parameters` are those of the sliding layers, if the model has any of their own.
PUBLISHED_SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["gptoss", "mxfp4"], {"swiglu_limit": 7.0, "rope_parameters": {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}}),
    **dict.fromkeys(["mistral", "ministral"], {"sliding_window": 256}),
    "olmo3yarn": {"rope_parameters": {"rope_theta": 300.0}},
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen35text"], {"linear_value_head_dim": 16}),
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": ["full_attention"] * 4},
}
CHANGES_SHAPES = {"linear_value_head_dim", "num_hidden_layers"}


def as_published(model: Path, folder: Path) -> Path:
    changes = dict(PUBLISHED_SETTINGS.get(model.name, {}))
    shutil.copytree(model, folder)
    whole = json.loads((model / "config.json").read_text())
    config = whole.get("text_config", whole)
    if rope := changes.pop("rope_parameters", None):
        config["rope_parameters"].get("sliding_attention", config["rope_parameters"]).update(rope)
    config.update(changes)
    (folder / "config.json").write_text(json.dumps(whole))
    if CHANGES_SHAPES & changes.keys():
        torch.manual_seed(0)
        fresh = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder).get_text_config())
        for parameter in fresh.parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)
        for old in folder.glob("model*.safetensors*"):
            old.unlink()
        fresh.save_pretrained(folder)
    return folder


def transformers_loss(model: Path, file: Path) -> float:
    network = hf.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    tokenizer, total, count = hf.PreTrainedTokenizerFast.from_pretrained(model), 0.0, 0
    for row in peer.read_rows(ROWS):
        example = peer.encode(tokenizer, row)
        trained = sum(label != peer.IGNORED for label in example["labels"][1:])
        with torch.no_grad():
            total += trained * network(input_ids=torch.tensor([example["input_ids"]]), labels=torch.tensor([example["labels"]])).loss.item()
        count += trained
    return total / count


def compare(binary: str, source: Path, scratch: Path) -> bool:
    def run(*arguments: Any) -> Any:
        return json.loads(subprocess.run([binary, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True, cwd=scratch).stdout)

    model = as_published(source, scratch / "model")
    has_experts = "expert" in (model / "config.json").read_text() and ("moe" in source.name or "oss" in source.name)
    lora = {"r": 4, "target_modules": "all-linear"} | ({"target_parameters": ["gate_up_proj", "down_proj"]} if has_experts else {})
    settings = {"base_model": str(model), "data_dir": str(ROWS), "val_rows": 0, "max_steps": 3, "learning_rate": 0.01, "lora": lora}
    (scratch / "train.yaml").write_text(json.dumps(settings))
    mix = [scratch, "--adapter", run("train", "--run-dir", "run")["adapter"]]
    exported = {quant: run("export", *mix, "--format", "gguf", "--quant", quant, "--out", f"{quant}.gguf") for quant in ["f32", "bf16", "q4_k_m"]}

    ids = hf.PreTrainedTokenizerFast.from_pretrained(model)(PROMPT).input_ids
    prompts = [ids[:length] for length in range(1, len(ids) + 1)]
    with servers.loradeck(binary, *mix) as server:
        replies = [server.call("/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}) for prompt in prompts]
        ours = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies]

    def likeliest(server: servers.Server, prompt: list[int]) -> float:
        # It fails on a reply that is no whole character, as a random model's often is. The probabilities are from before the bias.
        request = {"prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 1, "logit_bias": [["a", 100]], "cache_prompt": False}
        return server.call("/completion", request)["completion_probabilities"][0]["top_logprobs"][0]["logprob"]

    # llama.cpp picks LongRoPE's factors by its context's size, which is at least 256, and not by the text's length.
    original = json.loads((model / "config.json").read_text()).get("original_max_position_embeddings", 256)
    with servers.llama_cpp(scratch / "f32.gguf", "--ctx-size", 256) as server:
        same_ids = server.call("/tokenize", {"content": PROMPT, "add_special": True})["tokens"] == ids
        compared = [(prompt, own) for prompt, own in zip(prompts, ours, strict=True) if own and (original >= 256 or len(prompt) > original)]
        differences = [abs(own[0] - likeliest(server, prompt)) for prompt, own in compared]
    for quant in ["bf16", "q4_k_m"]:
        with servers.llama_cpp(scratch / f"{quant}.gguf") as server:
            likeliest(server, ids)
    agrees = same_ids and max(differences) < TOLERANCE
    line = f"{source.name:14}{'same' if agrees else 'DIFFERENT':10}{len(differences):3} positions within {max(differences):.1e}"
    if source.name == "llama":
        own, other = run("eval", *mix, "--data", ROWS)["loss"], transformers_loss(model, scratch / "f32.gguf")
        agrees &= abs(own - other) < 1e-4
        line += f"; loss {own:.6f}, and in transformers {other:.6f}"
    print(line, "" if same_ids else "with other token ids", f"(loaded again: {exported['f32']['max_logit_difference']:.0e})", flush=True)
    return agrees


def main(binary: str, names: list[str]) -> bool:
    all_agree = True
    for model in sorted(REFERENCE.glob("*/models/*")):
        if names and model.name not in names:
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                all_agree &= compare(binary, model, Path(folder))
            except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
                print(f"{model.name:14}FAILED: {error}", flush=True)
                all_agree = False
    return all_agree


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(0 if main(str(Path(sys.argv[1]).resolve()), sys.argv[2:]) else 1)
