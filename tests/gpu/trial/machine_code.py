"""Reads what decides a kernel's speed from its machine code: its registers, its blocks and its main loop."""

import re
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Multiprocessor:
    shared_bytes: int
    warps: int
    blocks: int


# From the table of compute capabilities in NVIDIA's programming guide.
MULTIPROCESSORS = {
    "sm_89": Multiprocessor(shared_bytes=100 << 10, warps=48, blocks=24),
    "sm_90": Multiprocessor(shared_bytes=228 << 10, warps=64, blocks=32),
}
# The driver's own share of a block's shared memory.
RESERVED_BYTES = 1024
# Each quarter of a multiprocessor has this many registers for a lane, which it gives out in eights.
QUARTER_REGISTERS = 512


@dataclass
class Geometry:
    threads: int
    shared_bytes: int


@dataclass
class Instruction:
    address: int
    operation: str
    text: str


def blocks(geometry: Geometry, registers: int, architecture: str) -> int:
    """How many of a kernel's blocks one multiprocessor holds."""
    limits = MULTIPROCESSORS[architecture]
    warps = min(limits.warps, 4 * (QUARTER_REGISTERS // (-(-registers // 8) * 8)))
    by_memory = limits.shared_bytes // (geometry.shared_bytes + RESERVED_BYTES)
    return min(limits.blocks, warps // (geometry.threads // 32), by_memory)


def geometries(ptx: str) -> dict[str, Geometry]:
    """Each kernel's `Geometry`, by the kernel's symbol."""
    found = {}
    for name, element, values in re.findall(r"(loradeck_\w+)_geometry(_\w+)\[\d+\] = \{([^}]*)\}", ptx):
        threads, shared_bytes = struct.unpack_from("<II", bytes(map(int, values.split(","))) + bytes(8))
        found[name + element] = Geometry(threads, shared_bytes)
    return found


def disassemble(cuobjdump: Path, fatbin: Path, architecture: str) -> dict[str, list[Instruction]]:
    """Each kernel's instructions, by its symbol."""
    listing = subprocess.check_output([cuobjdump, "--dump-sass", "--gpu-architecture", architecture, fatbin], text=True)
    kernels = {}
    for function in listing.split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/ +((?:@\S+ +)?([A-Z0-9_]+)[^;]*);", function)
        kernels[function.split()[0]] = [
            Instruction(int(address, 16), operation, text) for address, text, operation in lines
        ]
    return kernels


def count(code: list[Instruction], operation: str) -> int:
    return sum(instruction.operation == operation for instruction in code)


def loops(code: list[Instruction]) -> list[list[Instruction]]:
    """Each stretch of code from a branch's target to that branch, if it leads back and the kernel has not ended before."""
    end = max(instruction.address for instruction in code if instruction.operation == "EXIT")
    found = []
    for last in code:
        target = re.search(r"0x([0-9a-f]+) *$", last.text)
        if last.operation == "BRA" and target and int(target[1], 16) < last.address < end:
            found.append([other for other in code if int(target[1], 16) <= other.address <= last.address])
    return found


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """The shortest of the loops that have the most tensor-core instructions. Without any, it is empty.

    All of its instructions count, even those that only the last step or an odd shape runs.
    """
    with_products = [loop for loop in loops(code) if count(loop, "HMMA")]
    # Where there is a form for aligned rows, the other is left out.
    aligned = [loop for loop in with_products if any(re.search(r"LDG\S*\.128", line.text) for line in loop)]
    return max(aligned or with_products, key=lambda loop: (count(loop, "HMMA"), -len(loop)), default=[])


def loads_together(code: list[Instruction]) -> int:
    """The most loads of whole vectors that are issued with no branch between them, and before any of them is used."""
    most = 0
    waiting: set[int] = set()
    for instruction in code:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction.text)]
        if instruction.operation == "LDG" and ".128" in instruction.text:
            waiting.add(registers[0])
        elif instruction.operation == "BRA" or any(
            0 <= used - first < 4 for used in registers[1:] for first in waiting
        ):
            waiting.clear()
        most = max(most, len(waiting))
    return most
