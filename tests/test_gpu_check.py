"""The logic of `make gpu-check` and of the GPU's benchmark. None of this is a run on a GPU."""

from dataclasses import replace

import torch

import gemmlab as gl
from gemmlab import cli

import gpu
import gpu_check


def test_each_step_leaves_its_output_whatever_became_of_the_others(tmp_path):
    steps = [
        gpu_check.Step("hangs", ["-c", "import time; time.sleep(600)"], 0.2),
        gpu_check.Step("fails", ["-c", "raise SystemExit('it broke')"], 60),
        gpu_check.Step("passes", ["-c", "print('fine')"], 60),
    ]
    assert not gpu_check.run_steps(steps, tmp_path, "heading")
    lines = [line.partition(",")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()]
    outcomes = ["hangs: ran out of time", "fails: failed with exit status 1", "passes: passed"]
    assert lines == ["heading", *outcomes]
    assert (tmp_path / "fails.txt").read_text() == "it broke\n"
    assert gpu_check.run_steps(steps[2:], tmp_path, "heading")


def test_the_steps_are_valid_commands_and_fit_ten_minutes(tmp_path):
    live = replace(gl.live_device("cpu"), name="cuda:0", architecture="gfx942")
    steps = {step.name: step for step in gpu_check.steps(live, tmp_path)}
    assert sum(step.seconds for step in steps.values()) < 580
    record, verify = (
        cli._parser().parse_args(steps[n].arguments[2:]) for n in ("record", "verify")
    )
    assert (record.live, str(record.out), verify.device) == ("cuda:0", verify.file, "mi300")
    assert record.out.parent == tmp_path


def test_without_a_gpu_there_is_no_folder_even_with_the_interpreter(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([f"--out={tmp_path}"]) == 2
    assert "needs a GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_benchmark_prints_no_speed_without_a_gpu(interpreter, monkeypatch, capsys):
    assert gpu.main() == 0
    printed = capsys.readouterr().out
    assert "equal to mmaemu's" in printed and " ms" not in printed and "/s" not in printed
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert gpu.main() == 0 and "not measured" in capsys.readouterr().out
