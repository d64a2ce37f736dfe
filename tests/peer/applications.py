#!/usr/bin/env python3
"""Use `loradeck serve` as applications do, and check what they get.

    applications.py LORADECK [tools] [schemas] [harness]

tools:    Granite 4 completes a tool loop with OpenAI's client, whole and streamed, and fills a pydantic model.
schemas:  200 sampled replies of an untrained model satisfy their schemas, where they end within their limit.
harness:  lm-evaluation-harness scores two small tasks through the server as it does through transformers.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import jsonschema
import openai
import pydantic

import servers

TOOL_MODEL = "ibm-granite/granite-4.0-350m"
SCORED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNTRAINED_MODEL = Path(__file__).resolve().parents[1] / "reference/cases/models/llama"
REPLIES_PER_SCHEMA = 20


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT_TEXT = {"type": "string", "maxLength": 8}
PERCENT = {"type": "integer", "minimum": 0, "maximum": 100}
CHAIN = record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/link"}]})
SCHEMAS = [
    record(name=SHORT_TEXT, age=PERCENT),
    record(size={"enum": ["S", "größer", 3, None]}, is_new={"type": "boolean"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(inner=record(share={"type": "number", "minimum": -1, "exclusiveMaximum": 1})),
    record(note={"type": ["string", "null"], "minLength": 2, "maxLength": 5}) | {"required": []},
    {"type": "array", "items": PERCENT | {"multipleOf": 5}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "at"}, PERCENT], "items": False, "minItems": 2},
    {"anyOf": [record(left=SHORT_TEXT), record(right=PERCENT)]},
    {"$ref": "#/$defs/link", "$defs": {"link": CHAIN}},
]
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Iceland": "Reykjavík",
    "Australia": "Canberra",
    "Bhutan": "Thimphu",
    "Canada": "Ottawa",
    "Malawi": "Lilongwe",
}


class Order(pydantic.BaseModel):
    customer: str
    count: int
    fruit: Literal["apples", "limes", "pears"]


def client_of(server: servers.Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def run_tool_loop(client: openai.OpenAI, streams: bool) -> None:
    function = {"name": "get_weather", "description": "The weather now.", "parameters": record(city={"type": "string"})}
    messages: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"model": "base", "tools": [{"type": "function", "function": function}], "temperature": 0}

    def next_choice() -> Any:
        if not streams:
            return client.chat.completions.create(messages=messages, max_tokens=80, **options).choices[0]
        with client.chat.completions.stream(messages=messages, max_tokens=80, **options) as stream:
            return stream.get_final_completion().choices[0]

    asked = next_choice()
    [call] = asked.message.tool_calls
    assert asked.finish_reason == "tool_calls" and not asked.message.content, asked
    assert call.function.name == "get_weather" and json.loads(call.function.arguments) == {"city": "Oslo"}, call

    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "rain"}'}]
    answered = next_choice()
    assert answered.finish_reason == "stop" and "17" in answered.message.content, answered
    print("streamed:" if streams else "whole:", call.function.name, call.function.arguments, answered.message.content)


def tools(binary: str) -> None:
    with servers.loradeck(binary, "--model", TOOL_MODEL) as server:
        client = client_of(server)
        run_tool_loop(client, streams=False)
        run_tool_loop(client, streams=True)

        messages = [{"role": "user", "content": "Give the customer, count and fruit as JSON: Ada orders 12 limes."}]
        parsed = client.chat.completions.parse(model="base", messages=messages, response_format=Order, temperature=0)
        order = parsed.choices[0].message.parsed
        assert order == Order(customer="Ada", count=12, fruit="limes"), order
        print("parsed:", order)


def schemas(binary: str) -> None:
    ended = 0
    with servers.loradeck(binary, "--model", UNTRAINED_MODEL) as server:
        for seed, schema in enumerate(SCHEMAS):
            validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
            response = client_of(server).chat.completions.create(
                model="base",
                messages=[{"role": "user", "content": "Anything."}],
                response_format={"type": "json_schema", "json_schema": {"name": "any", "schema": schema}},
                n=REPLIES_PER_SCHEMA,
                seed=seed,
                max_tokens=400,
            )
            texts = [choice.message.content for choice in response.choices if choice.finish_reason == "stop"]
            assert texts, schema
            for text in texts:
                validator.validate(json.loads(text))
            ended += len(texts)
    print(f"{ended} of {len(SCHEMAS) * REPLIES_PER_SCHEMA} replies ended, and each of those satisfies its schema.")


def write_tasks(folder: Path) -> list[dict[str, Any]]:
    cities = list(CAPITALS.values())
    rows = []
    for index, (country, city) in enumerate(CAPITALS.items()):
        rows.append({"country": country, "city": city, "cities": [city, cities[index - 1], cities[index - 2]]})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": 0}
    writing = {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    }
    return [common | choosing | {"task": "choose"}, common | writing | {"task": "write"}]


def harness(binary: str) -> None:
    # It takes long to import, and only this trial needs it.
    import lm_eval

    with tempfile.TemporaryDirectory() as folder, servers.loradeck(binary, "--model", SCORED_MODEL) as server:

        def evaluate(backend: str, **arguments: str) -> Any:
            tasks = write_tasks(Path(folder))
            return lm_eval.simple_evaluate(backend, arguments, tasks, batch_size=4, device="cpu", bootstrap_iters=0)

        url = f"{server.url}/v1/completions"
        served = evaluate("local-completions", model="base", base_url=url, tokenizer=SCORED_MODEL)
        direct = evaluate("hf", pretrained=SCORED_MODEL, dtype="float32")

    def responses(task: str) -> Any:
        ours, theirs = ([sample["filtered_resps"] for sample in each["samples"][task]] for each in (served, direct))
        return [pair for row in zip(ours, theirs, strict=True) for pair in zip(*row, strict=True)]

    largest = max(abs(ours[0] - theirs[0]) for ours, theirs in responses("choose"))
    assert largest < 1e-3, largest
    assert all(ours[1] == theirs[1] for ours, theirs in responses("choose")), "they differ in what is greedy"
    assert all(ours == theirs for ours, theirs in responses("write")), responses("write")
    assert served["results"] == direct["results"]
    print(f"The scores are the same, and log-likelihoods differ by at most {largest:.1e}: {served['results']}")


if __name__ == "__main__":
    trials = {"tools": tools, "schemas": schemas, "harness": harness}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(trials):
        sys.exit(__doc__)
    for name in sys.argv[2:] or trials:
        trials[name](sys.argv[1])
