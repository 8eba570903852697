"""Several devices, reused studies, and parallel jobs."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from gemmlab.cli import main
from gemmlab.report import runners
from gemmlab.report.environment import environment, usable_cores
from gemmlab.report.job import plan_jobs

from projects import arguments, pdf_text, write_notebook
from support import GPUS, ROOT


def ran(capsys):
    """The studies of the last run that were not reused."""
    return set(re.findall(r"\] (\w+): \d+ s", capsys.readouterr().out))


def test_a_study_is_reused_only_while_all_that_it_depends_on_is_unchanged(
    project, capsys, monkeypatch, in_process
):
    notebook, layer, profile = (
        project / "notebooks" / "mine.ipynb",
        project / "w.npy",
        project / "p.yaml",
    )
    write_notebook(notebook, "Mine", "1", takes=["tensors", "size"])
    write_notebook(project / "notebooks" / "tensors.ipynb", "Tensors")
    np.save(layer, np.ones((2, 2)))
    profile.write_text("base: h100\nname: mine\ntitle: Mine")
    everything = {"method", "mine", "tensors", "evidence"}

    def rerun(*more):
        assert main(arguments(project, f"--tensors={layer}", f"--device={profile}", *more)) == 0
        return ran(capsys)

    assert rerun() == everything
    pdf = (project / "out/mine/report.pdf").read_bytes()
    assert rerun() == set() and (project / "out/mine/report.pdf").read_bytes() == pdf
    np.save(layer, np.full((2, 2), 2.0))
    assert rerun() == {"mine"}
    write_notebook(notebook, "Mine", "2", takes=["tensors", "size"])
    assert rerun() == {"mine"}
    (project / "params/presets/standard.yaml").write_text("size: 7\nlength: 9")
    (entry,) = project.glob("out/.cache/mine/method.*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert rerun() == {"mine", "method"}
    profile.write_text(profile.read_text() + "\nvary: {alignment_bits: 16}")
    assert rerun() == everything
    (project / "notebooks" / "helper.py").touch()
    assert rerun() == everything
    monkeypatch.setattr(runners, "environment", lambda: environment() | {"code": "edited"})
    assert rerun() == everything


def test_a_study_whose_profile_changed_under_it_is_not_kept(project, capsys, in_process):
    (profile := project / "p.yaml").write_text(text := "base: h100\nname: mine\ntitle: Mine")
    code = "import os\nif not os.path.exists('seen'):\n    os.mkdir('seen')\n"
    code += "    with open(device, 'a') as f: print('\\nvary: {alignment_bits: 9}', file=f)"
    write_notebook(project / "notebooks/mine.ipynb", "Mine", code)
    assert main(arguments(project, f"--device={profile}", "--jobs=1")) == 1
    assert "p.yaml changed while the studies ran" in capsys.readouterr().err
    profile.write_text(text)
    assert main(arguments(project, f"--device={profile}")) == 0
    assert "mine" in ran(capsys)


def test_a_failed_run_resumes_and_a_finished_live_one_is_measured_again(
    project, capsys, in_process
):
    notebook = project / "notebooks" / "mine.ipynb"
    write_notebook(notebook, "Mine", "1 / 0")
    assert main(arguments(project, "--live=cpu", "--jobs=1")) == 1
    assert "method" in ran(capsys)
    write_notebook(notebook, "Mine", "1")
    assert main(arguments(project, "--live=cpu")) == 0
    assert "method" not in ran(capsys)
    assert not (project / "out/.cache/h100-live").exists()


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_jobs_run_side_by_side_and_share_the_cores(project):
    for own, other in [("mine", "method"), ("method", "mine")]:
        code = f"""import os, pathlib, time
threads = os.environ["NUMBA_NUM_THREADS"] + os.environ["OMP_NUM_THREADS"]
pathlib.Path("{own}.started").write_text(threads)
deadline = time.monotonic() + 60
while not os.path.exists("{other}.started"):
    assert time.monotonic() < deadline
    time.sleep(0.05)"""
        write_notebook(project / "notebooks" / f"{own}.ipynb", own, code)
    assert main(arguments(project, "--jobs=2")) == 0
    assert (project / "notebooks/mine.started").read_text() == 2 * str(usable_cores() // 2)


def test_several_devices_get_a_report_each_and_one_comparison(project, in_process):
    (project / "notebooks/comparison.ipynb").write_bytes(
        (ROOT / "notebooks/comparison.ipynb").read_bytes()
    )
    (project / "small.yaml").write_text("lengths: [64, 256]\nseeds: 0\nsize: 8")
    assert main(arguments(project, "--device=a100,Ada,A100", f"--params={project}/small.yaml")) == 0
    out = project / "out"
    assert sorted(path.parent.name for path in out.glob("*/report.pdf")) == [
        "a100",
        "comparison",
        "l40s",
    ]
    assert "on 2 devices Emulated, not measured" in pdf_text(out / "comparison")[0]
    assert list(json.loads((out / "comparison/manifest.json").read_text())["compared"]) == [
        "a100",
        "l40s",
    ]
    classes = pd.read_csv(out / "comparison/tables/agreement.csv")
    assert set(classes.same_as[classes.format != "e4m3"]) == {"a100"}  # Ampere's unit is Ada's


def test_all_means_every_packaged_profile():
    names = [job.folder.name for job in plan_jobs(["ALL"], project=ROOT)]
    assert set(names) > {*GPUS, "adreno", "kunlun"} and names[-1] == "comparison"
