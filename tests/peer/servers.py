"""Starts loradeck's, llama.cpp's and Ollama's servers, each on a loopback port of its own, and calls them."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any


@dataclass
class Server:
    url: str
    environment: dict[str, str]

    def call(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command: list[Any], port: int, ready_path: str, **variables: str) -> Iterator[Server]:
    server = Server(f"http://127.0.0.1:{port}", os.environ | variables)
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=server.environment)
        try:
            while True:
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} has ended:\n{log.read()[-1500:]}")
                with contextlib.suppress(urllib.error.URLError, ConnectionError):
                    server.call(ready_path)
                    break
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            process.wait()


def loradeck(binary: str, *arguments: Any) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    return running([binary, "serve", *arguments, "--port", port], port, "/v1/models")


def llama_cpp(model: Path, *arguments: Any, is_exact: bool = True) -> contextlib.AbstractContextManager[Server]:
    """With `is_exact`, its cache is in f32, so that it rounds nothing that loradeck does not."""
    port = free_port()
    command = ["llama-server", "--model", model, "--jinja", "--host", "127.0.0.1", "--port", port, "--parallel", 1]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"] * is_exact
    return running([*command, *arguments], port, "/health")


def ollama(home: Path) -> contextlib.AbstractContextManager[Server]:
    """Run `ollama` commands with this server's `environment`."""
    port = free_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    return running(["ollama", "serve"], port, "/api/version", **variables)
