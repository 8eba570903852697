"""The shipped notebooks: their stored outputs, and their prose on other devices."""

import io
import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest

import gemmlab as gl
from gemmlab.analysis.upstream import clml, integer_weights, pytorch
from gemmlab.hardware.record import record
from gemmlab.hardware.recording import Recording, write_recording
from gemmlab.notebook import outputs
from gemmlab.report.notebooks import read_notebook

from in_process import run_cells
from support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
STUDIES = [path for path in NOTEBOOKS if path.stem not in ("tour", "model_drift", "comparison")]
BESIDE_OTHER_DEVICES = ("gradients", "porting")
SMALL = {"lengths": [8, 300, 600], "length": 130, "split_length": 130, "size": 4, "seeds": [0, 1]}
SMALL |= {"batches": [8, 300], "tolerance_seeds": 5, "sample_work": 1e5}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_outputs_are_stored_as_nbval_passes_a_notebook_without_them(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert any(outputs.MIME in output.get("data", {}) for cell in cells for output in cell.outputs)


def test_nbval_fails_when_one_number_of_a_table_changes(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "method.ipynb", 4)
    nbformat.write(notebook, tmp_path / "same.ipynb")
    records = [o["data"][outputs.MIME] for c in notebook.cells for o in c.get("outputs", ())]
    columns = next(record["columns"] for record in records if record["kind"] == "table")
    values = columns["block_error"].split("|")
    values[2] = f"{float(values[2]) * 1.000001:.8g}"  # far too little to show in the printed table
    columns["block_error"] = "|".join(values)
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    (tmp_path / "conftest.py").write_text((ROOT / "conftest.py").read_text())
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-rf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.findall(r"^FAILED (\w+)", done.stdout, re.MULTILINE) == ["changed"]


def run_here(path, parameters, monkeypatch):
    """What the notebook shows, run in this process. It must give no warning."""
    shown = [
        o for c in run_cells(read_notebook(path), parameters).cells for o in c.get("outputs", ())
    ]
    assert [output.text for output in shown if "RuntimeWarning" in output.get("text", "")] == []
    return [(output.data, output.metadata) for output in shown if "data" in output]


@pytest.mark.parametrize(
    ("name", "formats"),
    [("amax", ["e4m3"]), ("fp8_scaling", "e4m3"), ("tf32", "TF32"), ("split_k", ["bf16"])],
)
def test_formats_may_be_spelt_in_any_way(name, formats, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    settings = SMALL | {"formats": formats, "seeds": [0]}
    shown = run_here(ROOT / "notebooks" / f"{name}.ipynb", settings, monkeypatch)
    assert shown[0][0][outputs.MIME]["kind"] == "finding"


def test_one_output_is_no_evidence_of_a_bias(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    settings = SMALL | {"formats": "fp16", "size": 1, "seeds": [0]}
    shown = run_here(ROOT / "notebooks" / "input_families.ipynb", settings, monkeypatch)
    assert "too few" in shown[0][0]["text/markdown"]


@pytest.mark.parametrize("compared", [["v100", "adreno"], ["kunlun", "mi300", "mi300-rocm6.0"]])
def test_the_comparison_stays_whole_for_other_devices(compared, monkeypatch):
    shown = run_here(
        ROOT / "notebooks" / "comparison.ipynb", SMALL | {"compared": compared}, monkeypatch
    )
    finding = shown[0][0]["text/markdown"]
    assert "nan" not in finding and compared[0] in finding


def test_a_report_on_a_recording_raises_labels_and_owns_up_to_a_mismatch(tmp_path, monkeypatch):
    recording = record(gl.device("mi100"))
    cases = [case for case in recording.cases if case.group == "unit"]
    spoilt = next(case for case in cases if case.format == "bfloat16")
    spoilt.tensors["output"][0, 0] += 1
    machine = recording.machine | {"is_hardware": True, "architecture": "gfx908"}
    write_recording(Recording(machine, cases), tmp_path / "mine.npz")
    settings = {"device": "mi100", "recording": str(tmp_path / "mine.npz")}
    shown = run_here(ROOT / "notebooks" / "evidence.ipynb", settings, monkeypatch)
    labels = {row[0]: row[3] for row in shown[0][1][outputs.METADATA]["rows"]}
    assert (labels["fp16"], labels["bf16"]) == ("matches hardware", "published model")
    prose = " ".join(data.get("text/markdown", "") for data, _ in shown)
    assert "does not reproduce the recording for bfloat16" in prose and "no raw" not in prose


@pytest.mark.network
def test_a_real_model_drifts_between_gpus_by_about_its_own_rounding(smollm2, monkeypatch):
    shown = run_here(ROOT / "notebooks" / "model_drift.ipynb", {"tokens": 12}, monkeypatch)
    logits = pd.read_csv(io.StringIO(shown[-2][1][outputs.METADATA]["csv"]))
    assert logits.distance[0] == 0 and (logits.distance[1:] > 0).all()
    assert (logits.distance < 3 * logits.normwise).all() and (logits.normwise < 0.1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "v100", "live": "cpu"},
        {"device": "b200"},
        {"device": "adreno"},
        {"device": "kunlun"},
        *({"device": only} for only in ("tf32", "bf16", "fp16", "fp32, fp64", "e4m3")),
        {"device": "l40s", "live": "cpu", "formats": ["float8_e4m3fn"]},
        {"device": "mi250", "formats": ["float32"], "inputs": ["positive"], "seeds": [3]},
        {"device": "rtx5090", "formats": ["float4_e2m1fn"], "lengths": [1], "length": 1},
    ],
    ids=lambda settings: settings["device"],
)
@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_prose_and_tables_stay_whole_on_other_devices(path, settings, monkeypatch, tmp_path):
    if settings["device"] not in set(gl.devices().profile):  # as `probe --formats` writes it
        unit = f"{{formats: [{settings['device'].split(',')[0]}], instructions: x, rule: "
        unit += (
            "fma}" if "fp32" in settings["device"] else "align_floor, block: 8, alignment_bits: 24}"
        )
        double = ", {formats: fp64, accumulator: fp64, instructions: x, rule: fma}"
        units = unit + double * ("fp64" in settings["device"])
        (tmp_path / "p.yaml").write_text(f"name: own\ntitle: Own\nunits: [{units}]")
        settings = {"device": str(tmp_path / "p.yaml")}
    monkeypatch.setattr(pytorch, "CASES", [c for c in pytorch.CASES if len(c.shape) <= 11])
    for name in ("MIXED_TYPE_CASES", "ADRENO_CASES"):
        monkeypatch.setattr(integer_weights, name, getattr(integer_weights, name)[::9])
    monkeypatch.setattr(clml, "CASES", clml.CASES[3::9])
    if settings["device"] not in ("v100", "rtx5090"):  # rendering is most of a small study's time
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    shown = run_here(path, SMALL | settings, monkeypatch)
    kinds = [data[outputs.MIME]["kind"] for data, _ in shown]
    if path.stem not in ("method", "evidence", "conformance"):
        assert kinds[0] in ("finding", "skip")
    prose = " ".join(data.get("text/markdown", "") for data, _ in shown)
    assert not re.search(r"\bnan\b|\bNone\b(?! exceeds)| –[ .,]|\bnone\b(?! of)", prose), prose
    if path.stem not in BESIDE_OTHER_DEVICES:
        assert not re.search("mi300|Instinct MI300", prose), prose
    assert ("measured" in prose) <= ("live" in settings)
