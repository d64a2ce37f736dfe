#!/usr/bin/env python3
"""Call `loradeck serve` with OpenAI's own Python client, and then with 64 of them at once.

    openai_client.py LORADECK
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

import servers
from demo import Demo

CLIENTS = 64


def refused(kind: type[openai.APIStatusError], call: Any) -> Any:
    try:
        call()
    except kind as error:
        return error.param
    raise AssertionError(f"there was no {kind.__name__}")


def main(binary: str, scratch: Path) -> None:
    demo = Demo(binary, scratch / "demo")
    mix = ["--adapter", f"a={demo.train('a')}"]
    with servers.loradeck(binary, demo.folder, *mix) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def chat(prompt: str = "um can you like tell me how how bread is made", **options: Any) -> Any:
            options = {"model": "mix", "temperature": 0, "max_tokens": 32} | options
            return client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)

        def text(**options: Any) -> str:
            return chat(**options).choices[0].message.content

        assert [model.id for model in client.models.list()] == ["mix", "base", "a"]
        whole = chat(logprobs=True, top_logprobs=3)
        chunks = list(chat(stream=True, stream_options={"include_usage": True}))
        assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == text() == text(model="a")
        assert chunks[-1].usage == whole.usage and chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
        assert "".join(token.token for token in whole.choices[0].logprobs.content) == text()
        assert text(extra_body={"scales": ["a=0"]}) == text(model="base") != text()
        assert text(temperature=1.5, seed=1) == text(temperature=1.5, seed=1) != text(temperature=1.5, seed=2)
        assert text(stop=["bread"]) == text().split("bread")[0] != text()
        options = {"model": "base", "prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
        completed = client.completions.create(**options, logprobs=2).choices[0]
        assert completed.text == "".join(completed.logprobs.tokens) and "Paris" in completed.text
        assert completed.text == "".join(chunk.choices[0].text for chunk in client.completions.create(**options, stream=True))
        echoed = client.completions.create(**options | {"prompt": [options["prompt"], "One, two,"]}, echo=True, logprobs=1).choices
        assert echoed[0].text == options["prompt"] + completed.text == "".join(echoed[0].logprobs.tokens)
        assert echoed[1].text.startswith("One, two,") and echoed[1].logprobs.token_logprobs[0] is None
        sampled = [choice.message.content for choice in chat(n=3, temperature=1.5, seed=1).choices]
        assert len(set(sampled)) == 3 and sampled[0] == text(temperature=1.5, seed=1)
        assert text(model="base", frequency_penalty=2, presence_penalty=2) != text(model="base")
        assert text(extra_body={"structured_outputs": {"choice": ["yeast", "salt"]}}) in ["yeast", "salt"]
        assert text(response_format={"type": "json_object"}).startswith("{")
        assert server.call("/health") == {"status": "ok"}
        assert refused(openai.BadRequestError, lambda: chat(tools=[{"type": "function", "function": {"name": "bake"}}])) == "tools"
        assert refused(openai.BadRequestError, lambda: chat(n=1000)) == "n"
        assert refused(openai.NotFoundError, lambda: chat(model="other")) == "model"

        requests = [{"prompt": f"um tell me about the the number {n}", "model": ["mix", "base"][n % 2]} for n in range(CLIENTS)]
        start = time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            together = list(pool.map(lambda request: text(**request), requests))
        middle = time.monotonic()
        assert together == [text(**request) for request in requests]
        ratio = (time.monotonic() - middle) / (middle - start)
        print(f"All is as it should be. {CLIENTS} clients at once got the replies that they got in turn, {ratio:.1f}× as fast.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
