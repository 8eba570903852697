"""Run all that needs a GPU within ten minutes, and leave one folder to send back."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

import gemmlab as gl
from gemmlab.backends.live.device import LiveDevice
from gemmlab.devices.registry import packaged_like
from gemmlab.errors import prefixed

ROOT = Path(__file__).parents[1]
GPU = "cuda:0"


class Step(NamedTuple):
    """Python's arguments, and the step's share of the seconds. What it leaves goes to the next."""

    name: str
    arguments: list[str]
    seconds: float


def steps(gpu: LiveDevice, folder: Path) -> list[Step]:
    """One after another, so that nothing runs beside the benchmark."""
    recording, profile = str(folder / "recording.npz"), packaged_like(gpu.architecture)
    command = ["-m", "gemmlab"]
    # Without a profile of its own, the table shows how far the GPU is from IEEE 754.
    against = profile.name if profile else "ieee"
    tests = ["-m", "pytest", "tests", "-m", "gpu", "-v", "-n", "auto", "--maxprocesses", "4"]
    return [
        Step("record", [*command, "record", "--live", gpu.name, "--out", recording], 60),
        Step("benchmark", [str(ROOT / "benchmarks" / "gpu.py")], 130),
        Step("verify", [*command, "verify", recording, "--device", against], 110),
        Step("tests", tests, 270),
    ]


def run_step(step: Step, folder: Path, seconds: float) -> str:
    """Its output goes to a file of its name. Returns "passed", or what went wrong."""
    with (folder / f"{step.name}.txt").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *step.arguments], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log,
            stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers that it started
            process.wait()
    return f"failed with exit status {status}" if status else "passed"


def run_steps(listed: list[Step], folder: Path, heading: str) -> bool:
    """Whether all passed. A step that fails stops no other, and the summary is kept up to date."""
    lines, outcomes, deadline = [heading], [], time.monotonic()
    print(heading, flush=True)
    for step in listed:
        started = time.monotonic()
        deadline += step.seconds
        outcomes.append(run_step(step, folder, deadline - started))
        lines.append(f"{step.name}: {outcomes[-1]}, after {time.monotonic() - started:.0f} s")
        print(lines[-1], flush=True)
        (folder / "summary.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return set(outcomes) == {"passed"}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs"), help="where the folder goes")
    folder = parser.parse_args(argv).out.expanduser().absolute()
    folder /= time.strftime("gpu-check-%Y%m%d-%H%M%S")
    os.environ.pop("TRITON_INTERPRET", None)  # all that the folder holds must come from the GPU
    try:
        if not torch.cuda.is_available():
            raise gl.InputError(f"it needs a GPU, and torch {torch.__version__} sees none")
        gpu = gl.live_device(GPU)
        with prefixed(f"cannot make {folder}"):
            folder.mkdir(parents=True)
    except gl.InputError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    heading = f"{gpu.title} ({gpu.architecture}), {gpu.library}, gemmlab {gl.__version__}"
    passed = run_steps(steps(gpu, folder), folder, heading)
    print(f"send back {folder}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
