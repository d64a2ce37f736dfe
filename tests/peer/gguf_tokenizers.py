#!/usr/bin/env python3
"""See that llama.cpp gives the same token ids as each kind of tokenizer that a GGUF export can describe.

    gguf_tokenizers.py LORADECK

Each tokenizer is trained here on the manual, and is given to a tiny random model. It needs what consumers.py needs.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import servers

ROOT = Path(__file__).resolve().parents[2]
TEXTS = [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))] + ["It's 12345 o'CLOCK,\n\n  naïve 日本語 🙂</s>camelCase/x\t"]
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "Llama 3": rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "Qwen2": rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "Qwen3.5": rf"{ENDINGS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}",
    "Tekken": rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "o200k": rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
}


def byte_level(pattern: str, ignore_merges: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=2000, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False))
    return tokenizer


def sentencepiece(adds_space: bool) -> Tokenizer:
    """Its merges are listed as transformers lists those of a SentencePiece model: every way to make each token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace()])
    trained.train_from_iterator(TEXTS[:-1], trainers.BpeTrainer(vocab_size=1700, show_progress=False))
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [(piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)) if piece[:at] in vocabulary and piece[at:] in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def agrees(binary: str, family: str, tokenizer: Tokenizer, scratch: Path) -> bool:
    config = hf.AutoConfig.from_pretrained(ROOT / "tests/reference" / family)
    config.vocab_size = tokenizer.get_vocab_size() + 5
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(scratch / "model")
    tokenizer.save(str(scratch / "model/tokenizer.json"))
    (scratch / "model/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    export = [binary, "export", "--model", scratch / "model", "--format", "gguf", "--out", scratch / "a.gguf"]
    subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
    with servers.llama_cpp(scratch / "a.gguf") as server:
        return all(server.call("/tokenize", {"content": text, "add_special": True})["tokens"] == tokenizer.encode(text).ids for text in TEXTS)


def main(binary: str) -> bool:
    cases = {name: ("cases/models/llama", byte_level(pattern, name == "Llama 3")) for name, pattern in PATTERNS.items()}
    cases["Llama 2"] = ("cases/models/llama", sentencepiece(adds_space=True))
    cases["Gemma 3"] = ("cases/models/gemma3", sentencepiece(adds_space=False))
    cases["Gemma 4"] = ("families/models/gemma4text", sentencepiece(adds_space=False))
    all_agree = True
    for name, (family, tokenizer) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            same = agrees(binary, family, tokenizer, Path(folder))
        print(f"{name:10}{'same' if same else 'DIFFERENT'}", flush=True)
        all_agree &= same
    return all_agree


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(0 if main(sys.argv[1]) else 1)
