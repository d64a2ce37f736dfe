"""Runs a part's rows, each in a process of its own, so that a crash or a hang costs only that row."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

PART_SECONDS = 460
ROW_SECONDS = 300


@dataclass
class Finding:
    is_well: bool
    text: str


Rows = dict[str, Callable[[], Finding]]


def answer(row: Callable[[], Finding], pipe: Connection) -> None:
    # With a group of its own, the programs that the row starts can be ended with it.
    os.setpgrp()
    try:
        pipe.send(row())
    except Exception as error:  # noqa: BLE001 - any failure of a row is its finding
        traceback.print_exc(limit=-2)
        last_line = str(error).strip().rpartition("\n")[2]
        pipe.send(Finding(False, f"{type(error).__name__}: {last_line}"))


def run_row(row: Callable[[], Finding], seconds: float) -> Finding:
    if seconds <= 0:
        return Finding(False, "not tried, since the part's time is up")
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=answer, args=(row, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return Finding(False, f"stopped after {seconds:.0f} s")
        return receiver.recv()
    except EOFError:
        return Finding(False, "its process died")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def run_part(rows: Rows) -> list[bool]:
    """Prints each row as it ends, and tells for each whether it is well."""
    deadline = time.monotonic() + PART_SECONDS
    results = []
    for name, row in rows.items():
        start = time.monotonic()
        finding = run_row(row, min(ROW_SECONDS, deadline - start))
        verdict = "ok" if finding.is_well else "SHORT"
        print(f"{name:44}{verdict:6}{time.monotonic() - start:4.0f} s  {finding.text}", flush=True)
        results.append(finding.is_well)
    return results
