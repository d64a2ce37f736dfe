"""The binary under trial, and where the trial's files are."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
TESTS = ROOT / "tests"
# The races are those of the CPU's figures.
sys.path.insert(0, str(TESTS / "peer"))


@dataclass
class Program:
    binary: Path
    device: str
    scratch: Path

    def json(self, *arguments: object, **environment: str) -> Any:
        """Runs a command on the device, and gives what it prints."""
        command = [self.binary, *map(str, arguments), "--device", self.device, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
        if not done.stdout:
            raise RuntimeError(done.stderr.strip())
        return json.loads(done.stdout)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))
