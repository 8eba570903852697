"""The logic of `make gpu-check` and of the GPU's benchmark. None of this is a run on a GPU."""

import ast
import getpass
import socket
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
import torch

import gemmlab as gl
from gemmlab import cli

import gpu
import gpu_check
import node_packages
from support import ROOT


def step(name, code, seconds=60):
    return gpu_check.Step(name, [sys.executable, "-c", code], seconds)


def test_each_step_leaves_its_output_whatever_became_of_the_others(tmp_path):
    steps = [
        step("hangs", "import time; time.sleep(600)", 0.2),
        step("fails", "raise SystemExit('it broke')"),
        gpu_check.Step("absent", [tmp_path / "python"], 1),
        step("passes", f"print(open({str(tmp_path / 'summary.txt')!r}).readlines()[-1], end='')"),
    ]
    assert not gpu_check.run_steps(steps, tmp_path, "heading")
    lines = [line.partition(",")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()]
    assert lines == [
        "heading",
        "hangs: ran out of time",
        "fails: failed with exit status 1",
        "absent: could not start (No such file or directory)",
        "passes: passed",
    ]
    assert (tmp_path / "fails.txt").read_text() == "it broke\n"
    assert (tmp_path / "passes.txt").read_text() == "passes: not finished\n"
    assert gpu_check.run_steps(steps[3:], tmp_path, "heading")


def test_the_folder_holds_no_path_user_or_host(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    written = {
        f'File "{ROOT}/gemmlab/cli.py", line 3': 'File "…/gemmlab/cli.py", line 3',
        "/home/Ada Lovelace/x.txt and /scratch/ada": "…/x.txt and …/USER",
        "tmp_path = Path('/tmp/pytest-of-ada/test0')": "tmp_path = Path('…/test0')",
        "file:///data/group/x.whl": "file://…/x.whl",
        "ada@node7 is node7.lab.example": "USER@HOST is HOST",
        "3 adds/s, a / b, tests/x.py, adapt": "3 adds/s, a / b, tests/x.py, adapt",
    }
    gpu_check.run_steps([step("log", f"print(*{list(written)}, sep='\\n')")], tmp_path, "")
    assert (tmp_path / "log.txt").read_text("utf-8").splitlines() == list(written.values())


def test_the_recording_comes_first_and_all_fits_in_eight_minutes(tmp_path):
    live = replace(gl.live_device("cpu"), name="cuda:0", architecture="gfx942")
    steps = gpu_check.steps(live, tmp_path, tmp_path / "environment", None)
    assert [step.name for step in steps] == ["record", "install", "verify", "tests", "benchmark"]
    assert sum(step.seconds for step in steps) <= 480
    python, *arguments = map(str, steps[0].command)
    record = cli._parser().parse_args(arguments[2:])
    assert (python, record.live, record.out.parent) == (sys.executable, "cuda:0", tmp_path)


@pytest.mark.parametrize(
    ("architecture", "profile", "status"),
    [("gfx942", "mi300", 1), ("sm_61", "ieee", 0), ("cpu", "ieee", 0)],
)
def test_only_a_gpus_own_profile_must_match(architecture, profile, status, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "argv", ["-c", "r.npz", architecture])
    monkeypatch.setattr(cli, "main", lambda arguments: calls.append(arguments) or 1)
    with pytest.raises(SystemExit, match=str(status)):
        exec(gpu_check._VERIFY, {})
    assert calls == [["verify", "r.npz", "--device", profile]]


def test_the_gpus_tests_import_only_what_a_node_is_given():
    def imports(file):
        for node in ast.parse(file.read_text("utf-8")).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                own = [ROOT / folder / f"{name}.py" for folder in ("tests", "benchmarks", "tools")]
                found = next(filter(Path.exists, own), None)
                yield from imports(found) if found else [name]

    files = [*gpu_check.gpu_test_files(), *ROOT.glob("tests/**/conftest.py"), ROOT / "conftest.py"]
    assert {"test_gpu.py", "test_live.py", "test_convolution.py"} <= {file.name for file in files}
    given = {name.replace("-", "_") for name in node_packages.requirements()}
    needed = {name for file in files for name in imports(file)}
    assert needed - given - sys.stdlib_module_names <= {"gemmlab", "yaml"}


def test_what_a_node_lacks_is_installed_from_wheels_beside_its_own(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "lacking-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lacking.py", "import iniconfig")
        info = "lacking-1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: lacking\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    pytest.importorskip("pip", reason="needs pip, which a real folder of wheels brings")
    monkeypatch.setattr(
        node_packages, "requirements", lambda: {x: x for x in ("lacking", "pytest")}
    )
    assert node_packages.install(tmp_path / "environment", tmp_path) == 0
    subprocess.run([tmp_path / "environment/bin/python", "-c", "import lacking"], check=True)
    assert not list(metadata.distributions(name="lacking"))


def test_without_a_gpu_there_is_no_folder_even_with_the_interpreter(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([f"--out={tmp_path}"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert gpu_check.main([f"--out={tmp_path}", "--live=cpu", f"--wheels={tmp_path}/none"]) == 2
    assert "`make wheels`" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_benchmark_prints_no_speed_without_a_gpu(interpreter, monkeypatch, capsys):
    assert gpu.main() == 0
    printed = capsys.readouterr().out
    assert "equal to mmaemu's" in printed and " ms" not in printed and "/s" not in printed
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert gpu.main() == 0 and "not measured" in capsys.readouterr().out
