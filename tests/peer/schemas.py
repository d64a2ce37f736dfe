#!/usr/bin/env python3
"""Time generation with and without a schema, in turn, and give the ratio of the tokens a second.

    schemas.py LORADECK [--rows N…] [--rounds N] [--tokens N] [--model NAME]

It needs only Python. No reply can end within --tokens, since the prompts ask for long stories and the schemas for long
lists, so both sides generate the same number of tokens. That is checked. Loading and compiling the schema are left out.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SUBJECTS = "lighthouse farm ship fox robot king river storm baker garden train violin desert dragon teacher bridge"


def long_list_of(**properties: Any) -> dict[str, Any]:
    item = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "array", "items": item, "minItems": 100}


SCHEMAS = {
    "fixed values": long_list_of(
        mood={"enum": ["calm", "tense"]}, day={"type": "integer"}, is_night={"type": "boolean"}
    ),
    "free strings": long_list_of(title={"type": "string"}, story={"type": "string"}),
    "maxLength": long_list_of(title={"type": "string", "maxLength": 20}, story={"type": "string", "maxLength": 200}),
}


def rate(options: argparse.Namespace, folder: Path, rows: int, schema: dict[str, Any] | None) -> float:
    subjects = itertools.cycle(SUBJECTS.split())
    prompts = [f"Write a long story about a {next(subjects)}, in {row + 10} chapters." for row in range(rows)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    (folder / "replies.jsonl").unlink(missing_ok=True)
    command = [options.loradeck, "generate", "--model", options.model, "--max-new-tokens", options.tokens, "--json"]
    command += [
        "--data",
        folder / "rows.jsonl",
        "--out",
        folder / "replies.jsonl",
        "--set=system_prompt=You are a storyteller.",
    ]
    if schema:
        (folder / "schema.json").write_text(json.dumps(schema))
        command += ["--schema", folder / "schema.json"]

    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    report = json.loads(done.stdout)
    if report["tokens"] != rows * options.tokens:
        sys.exit("a reply has ended early, so the rates cannot be compared: give fewer --tokens")
    return report["tokens"] / report["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loradeck")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for rows in options.rows:
            for name, schema in SCHEMAS.items():
                free = []
                held = []
                for _ in range(options.rounds):
                    free.append(rate(options, Path(folder), rows, None))
                    held.append(rate(options, Path(folder), rows, schema))
                ratio = statistics.median(a / b for a, b in zip(held, free, strict=True))
                line = f"{rows:3} rows, {name:12} {statistics.median(held):6.1f} with the schema,"
                print(f"{line} {statistics.median(free):6.1f} tokens a second without: {ratio:.2f}×", flush=True)


if __name__ == "__main__":
    main()
