"""The packages that `make gpu-check` needs on a GPU node: download them, or install them there.

It imports only the standard library.
"""

import argparse
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ON_THE_NODE = ("torch", "numpy", "numba")
# No check needs these. pip would also choose papermill's dependencies by its own Python's version.
FOR_REPORTS = ("ipykernel", "nbformat", "papermill", "pypandoc-binary", "typst")
NEEDS_TORCH = "mmaemu"  # and nothing else but NumPy


def requirements() -> dict[str, str]:
    """By name: what the tests that need a GPU import, through gemmlab or themselves."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["gpu-check"]]
    by_name = {re.split(r"[^\w-]", text)[0]: text for text in listed}
    return {name: text for name, text in by_name.items() if name not in FOR_REPORTS}


def download(wheels: Path, python: str, cpu: str) -> int:
    """For Linux with glibc 2.28 or later, which torch's own wheels need too."""
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    pip = [sys.executable, "-m", "pip", "download", f"--dest={wheels}", "--only-binary=:all:"]
    pip += [f"--python-version={python}", *(f"--platform={name}_{cpu}" for name in platforms)]
    wanted = {name: text for name, text in requirements().items() if name not in ON_THE_NODE}
    alone = ["--no-deps", wanted.pop(NEEDS_TORCH), "pip"]
    if status := subprocess.call([*pip, *wanted.values()]) or subprocess.call([*pip, *alone]):
        return status
    print(f"{wheels} holds wheels for Python {python} on {cpu}: copy it to the node")
    return 0


def install(environment: Path, wheels: Path | None) -> int:
    """Make an environment that has this Python's packages, and add what they lack to it alone."""
    venv.create(environment, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    own_pip = sorted(wheels.glob("pip-*.whl")) if wheels else []
    (site / "node.pth").write_text("".join(f"{path}\n" for path in (ROOT, *sys.path[1:], *own_pip)))
    source = ["--no-index", f"--find-links={wheels}"] if wheels else ["--retries=1", "--timeout=10"]
    wanted = [text for name, text in requirements().items() if name != "torch"]
    pip = [environment / "bin" / "python", "-m", "pip", "--disable-pip-version-check"]
    if status := subprocess.call([*pip, "install", "--no-compile", *source, *wanted]):
        version = sysconfig.get_python_version()
        print(f"On a connected machine, run `make wheels NODE_PYTHON={version}`, and bring them")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=lambda text: Path(text).expanduser().absolute())
    parser.add_argument("--install", type=Path, metavar="ENVIRONMENT", help="or else download")
    parser.add_argument("--python", default=sysconfig.get_python_version(), help="the node's")
    parser.add_argument("--cpu", default="x86_64", choices=["x86_64", "aarch64"], help="the node's")
    given = parser.parse_args()
    if given.install:
        return install(given.install, given.wheels)
    return download(given.wheels or ROOT / "wheels", given.python, given.cpu)


if __name__ == "__main__":
    sys.exit(main())
