"""Records when each of a program's kernels runs on the card, by way of recorder.cpp."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .libraries import wheel_folders

TOOLKIT = Path("/usr/local/cuda")


@dataclass
class Launch:
    kernel: str
    start_ns: int
    end_ns: int


def environment(scratch: Path, times: Path) -> dict[str, str]:
    """What makes a program write its launches to `times`. CUPTI is that of the toolkit, or else of PyTorch's wheels."""
    library = scratch / "recorder.so"
    if not library.exists():
        includes = [TOOLKIT / "include", TOOLKIT / "extras/CUPTI/include", *wheel_folders("include")]
        folders = [TOOLKIT / "lib64", TOOLKIT / "extras/CUPTI/lib64", *wheel_folders("lib")]
        cupti = next((found for folder in folders for found in sorted(folder.glob("libcupti.so*"))), None)
        if not cupti:
            raise FileNotFoundError("there is no libcupti.so")
        command = [
            "c++",
            "-shared",
            "-fPIC",
            *(f"-I{folder}" for folder in includes),
            Path(__file__).with_suffix(".cpp"),
        ]
        subprocess.run([*command, cupti, f"-Wl,-rpath,{cupti.parent}", "-o", library], check=True)
    return {"CUDA_INJECTION64_PATH": str(library), "KERNEL_TIMES": str(times)}


def short_name(symbol: str) -> str:
    if ours := re.fullmatch(r"loradeck_(\w+)_[a-z0-9]+", symbol):
        return ours[1]
    return "cuBLAS" if re.search(r"nvjet|gemm|gemv|cutlass|cublas", symbol) else symbol[:28]


def read(times: Path) -> list[Launch]:
    launches = []
    for line in times.read_text().splitlines():
        symbol, start, end = line.split("\t")
        launches.append(Launch(short_name(symbol), int(start), int(end)))
    return sorted(launches, key=lambda launch: launch.start_ns)
