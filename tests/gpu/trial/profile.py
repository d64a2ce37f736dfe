"""Shows where the card's time goes in a job's steps, kernel by kernel."""

import subprocess
import sys
from collections import Counter

from . import recorder
from .program import TESTS, Program
from .races import train_adapter, write_in_loradeck
from .shapes import Job, write_job
from .table import Finding

KERNELS_SHOWN = 18


def profile(program: Program, job: Job) -> Finding:
    config = write_job(program, job)
    times = config.parent / "times.tsv"
    recording = recorder.environment(program.scratch, times)
    if job.family == "generation":
        write_in_loradeck(program, config, train_adapter(program, config), rows=1, tokens=job.tokens, **recording)
        last_kernel = "pick"
    else:
        program.json("train", config, "--run-dir", config.parent / "run", **recording)
        last_kernel = "adamw"

    # The first half of the steps is left out, and with it the start.
    launches = recorder.read(times)
    ends = [index for index, launch in enumerate(launches) if launch.kernel == last_kernel]
    ends = ends[len(ends) // 2 :]
    steps = len(ends) - 1
    counts: Counter[str] = Counter()
    milliseconds: Counter[str] = Counter()
    for launch in launches[ends[0] + 1 : ends[-1] + 1]:
        counts[launch.kernel] += 1
        milliseconds[launch.kernel] += (launch.end_ns - launch.start_ns) / 1e6 / steps
    step = (launches[ends[-1]].end_ns - launches[ends[0]].end_ns) / 1e6 / steps
    lines = [f"a step takes {step:.2f} ms, of which the card works {milliseconds.total():.2f}"]
    for kernel, own in milliseconds.most_common(KERNELS_SHOWN):
        lines.append(f"    {kernel:28}{own:7.2f} ms{counts[kernel] / steps:5.0f} launches")
    return Finding(True, "\n".join(lines))


def kernels_alone(program: Program) -> Finding:
    command = [sys.executable, TESTS / "gpu/bench", "--program", program.binary.with_name("kernel-bench")]
    return Finding(subprocess.run(command, check=False).returncode == 0, "the microseconds are above")
