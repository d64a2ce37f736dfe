"""Lets the CUDA build start on a machine that has PyTorch's wheels, and perhaps no toolkit or no driver."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

# How the functions of each library that the binary is linked to begin.
PREFIXES = {
    "libcurand": "curand",
    "libcublas": "cublas",
    "libcudart": "(?:__)?cuda",
    "libnvrtc": "nvrtc",
    "libcuda": "cu[A-Z]",
}


def wheel_folders(kind: str) -> list[Path]:
    """The `lib` or `include` folders of NVIDIA's wheels."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else []
    return sorted(folder for root in roots for folder in Path(root).glob(f"*/{kind}"))


def add_to_path(folders: list[Path]) -> None:
    known = os.environ.get("LD_LIBRARY_PATH")
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [known, *map(str, folders)]))


def write_empty_library(binary: Path, name: str, folder: Path) -> None:
    """A library of that name, whose functions do nothing. They are those that the binary asks for."""
    wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", binary], text=True)
    functions = re.findall(rf" ({PREFIXES[name.partition('.')[0]]}\w*)", wanted)
    source = "".join(f"int {function}() {{ return 0; }}\n" for function in functions)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver", "-x", "c", "-", "-o", folder / name]
    subprocess.run(command, input=source, text=True, check=True)


def supply(binary: Path, scratch: Path, needs_card: bool) -> None:
    """Puts the wheels' libraries on the path, and an empty one for each missing library that will not be used.

    On a card that is only cuRAND, which candle opens and loradeck never draws from.
    """
    add_to_path(wheel_folders("lib"))
    linked = subprocess.run(["ldd", binary], capture_output=True, text=True, check=False).stdout
    folder = scratch / "libraries"
    folder.mkdir()
    unused = ["libcurand"] if needs_card else PREFIXES
    for name in set(re.findall(r"(\S+) => not found", linked)):
        if name.partition(".")[0] in unused:
            write_empty_library(binary, name, folder)
    add_to_path([folder])
