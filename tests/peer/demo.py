"""The demo's experiment with adapters of a few steps, for the trials that need real ones."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import yaml

import peer


@dataclass
class Demo:
    binary: str
    folder: Path
    base_model: str | None = None

    def __post_init__(self) -> None:
        self.run("init", *(["--model", self.base_model] if self.base_model else []))
        config = yaml.safe_load((self.folder / "train.yaml").read_text())
        self.system_prompt = config["system_prompt"]
        self.model = Path(huggingface_hub.snapshot_download(config["base_model"], allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"))

    def run(self, command: str, *arguments: str | int | Path) -> Any:
        line = [self.binary, command, self.folder, *arguments, "--json"]
        return json.loads(subprocess.check_output(list(map(str, line))))

    def train(self, name: str, *settings: str) -> Path:
        sets = [f"--set={setting}" for setting in ["max_steps=8", "val_rows=0", *settings]]
        return Path(self.run("train", "--run-dir", self.folder / "runs" / name, *sets)["adapter"])

    def templated(self, tokenizer: Any, prompt: str) -> str:
        messages = peer.as_messages({"messages": [{"role": "user", "content": prompt}]}, self.system_prompt)
        return peer.render(tokenizer, messages, open_turn=True)

    @torch.no_grad()
    def greedy(self, model: Any, tokenizer: Any, prompt: str, tokens: int) -> list[int]:
        inputs = tokenizer(self.templated(tokenizer, prompt), add_special_tokens=False, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
