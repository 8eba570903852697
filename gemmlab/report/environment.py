"""What a study's results may depend on, beside its notebook and its inputs."""

import hashlib
import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import gemmlab
from gemmlab.backends.live.device import live_device

_ROOT = Path(gemmlab.__file__).parent
_NAMED = ("torch", "numpy", "numba", "llvmlite", "pandas", "matplotlib", "papermill", "typst")


def environment() -> dict[str, Any]:
    """Hashes of gemmlab's code and of all packages' versions, the main versions, and the CPU."""
    code = hashlib.sha256()
    for path in code_files():
        place = path.relative_to(_ROOT).as_posix()
        code.update(place.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return {"code": code.hexdigest(), **_installed()}


def code_files() -> list[Path]:
    found = [*_ROOT.rglob("*.py"), *_ROOT.glob("devices/profiles/*.yaml")]
    return sorted(path for path in found if "bundled" not in path.relative_to(_ROOT).parts)


@cache
def _installed() -> dict[str, Any]:
    installed = sorted(f"{package.name} {package.version}" for package in metadata.distributions())
    versions = {"gemmlab": gemmlab.__version__, "python": platform.python_version()}
    return {
        "packages": hashlib.sha256(repr(list(dict.fromkeys(installed))).encode()).hexdigest(),
        "versions": versions | {name: _version(name) for name in _NAMED},
        "processor": live_device("cpu").title,
    }


def usable_cores() -> int:
    """Those that this process may run on, or NUMBA_NUM_THREADS if that is fewer."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limit = os.environ.get("NUMBA_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # as where a package manager keeps no record for pip
        return "unknown"
