"""The shipped notebooks: their stored outputs, and their prose on other devices."""

import copy
import io
import os
import re
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest

import gemmlab as gl
from gemmlab.notebook import outputs
from gemmlab.report.job import plan_job
from gemmlab.report.notebooks import read_notebook
from gemmlab.validation.record import record
from gemmlab.validation.recording import Recording, write_recording

from in_process import run_cells
from projects import TINY
from support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
STUDIES = [
    path for path in NOTEBOOKS if path.stem not in ("tour", "model_drift", "comparison", "template")
]
BESIDE_OTHER_DEVICES = ("gradients", "porting")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_outputs_are_stored_as_nbval_passes_a_notebook_without_them(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert any(outputs.MIME in output.get("data", {}) for cell in cells for output in cell.outputs)


def test_nbval_fails_when_one_number_changes_and_stops_at_require(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "template.ipynb", 4)
    table = next(cell for cell in notebook.cells if "nb.table(" in cell.source)
    stop = nbformat.v4.new_code_cell('nb.require(False, "No GPU.")\n1 / 0')
    notebook.cells += [changed := copy.deepcopy(table), stop, nbformat.v4.new_code_cell("1 / 0")]
    changed.id = "changed"
    records = [o["data"][outputs.MIME] for o in changed.outputs]
    columns = next(record["columns"] for record in records if record["kind"] == "table")
    values = columns["S = 4"].split("|")
    values[1] = f"{float(values[1]) * 1.000001:.8g}"  # far too little to show in the printed table
    columns["S = 4"] = "|".join(values)
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    (tmp_path / "conftest.py").write_text((ROOT / "conftest.py").read_text())
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-rf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.findall(r"^FAILED .*::(Cell \d+)", done.stdout, re.MULTILINE) == ["Cell 4"]
    assert "1 failed, 4 passed, 2 skipped" in done.stdout


def run_here(path, parameters):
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
def test_formats_may_be_spelt_in_any_way(name, formats, no_rendering):
    settings = TINY | {"formats": formats, "seeds": [0]}
    shown = run_here(ROOT / "notebooks" / f"{name}.ipynb", settings)
    assert shown[0][0][outputs.MIME]["kind"] == "finding"


def test_one_output_is_no_evidence_of_a_bias(no_rendering):
    settings = TINY | {"formats": "fp16", "size": 1, "seeds": [0]}
    shown = run_here(ROOT / "notebooks" / "input_families.ipynb", settings)
    assert any("too few" in data.get("text/markdown", "") for data, _ in shown)


@pytest.mark.parametrize("compared", [["v100", "adreno"], ["kunlun", "mi300", "mi300-rocm6.0"]])
def test_the_comparison_stays_whole_for_other_devices(compared, no_rendering):
    shown = run_here(ROOT / "notebooks" / "comparison.ipynb", TINY | {"compared": compared})
    finding = shown[0][0]["text/markdown"]
    assert "nan" not in finding and compared[0] in finding


def test_a_report_on_a_recording_raises_labels_and_owns_up_to_a_mismatch(tmp_path):
    recording = record(gl.device("mi100"))
    cases = [case for case in recording.cases if case.group == "unit"]
    spoilt = next(case for case in cases if case.format == "bfloat16")
    spoilt.tensors["output"][0, 0] += 1
    machine = recording.machine | {"is_hardware": True, "architecture": "gfx908"}
    write_recording(Recording(machine, cases), tmp_path / "mine.npz")
    settings = {"device": "mi100", "recording": str(tmp_path / "mine.npz")}
    shown = run_here(ROOT / "notebooks" / "evidence.ipynb", settings)
    labels = {row[0]: row[3] for row in shown[0][1][outputs.METADATA]["rows"]}
    assert (labels["fp16"], labels["bf16"]) == ("matches hardware", "published model")
    prose = " ".join(data.get("text/markdown", "") for data, _ in shown)
    assert "does not reproduce the recording for bfloat16" in prose and "no raw" not in prose


def prose_of(name, **settings):
    shown = run_here(ROOT / "notebooks" / f"{name}.ipynb", TINY | settings)
    return " ".join(data.get("text/markdown", "") for data, _ in shown)


@pytest.mark.parametrize("name", ["error_growth", "input_families"])
def test_a_device_without_float16_leads_with_bfloat16(name, no_rendering):
    assert "of a bfloat16 product" in prose_of(name, device="zen5", formats=None)


def test_a_varied_profile_does_not_claim_the_recordings_of_its_base(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("base: mi300\nname: mine\ntitle: Mine\nvary: [{alignment_bits: 20}]")
    assert "all 111 results" in prose_of("evidence", device="mi300")
    assert "all 111 results" not in prose_of("evidence", device=str(file))


@pytest.mark.parametrize("device", gl.devices().profile)
def test_the_method_defines_just_the_terms_that_its_rules_use(device, no_rendering, monkeypatch):
    said = []
    monkeypatch.setattr("gemmlab.notebook.rules.text", said.append)
    gl.notebook.describe_units(device)
    terms, rules = said[0].split("\n\n", 1)
    assert ("TF32" in terms) == ("tf32" in gl.device(device).formats)
    assert ("{chop}" in terms, "{down}" in terms) == ("{chop}" in rules, "{down}" in rules)
    assert ("Let $e(x)" in terms) >= ("e(c)" in rules)


@pytest.mark.network
def test_a_real_model_drifts_between_gpus_by_about_its_own_rounding(smollm2, no_rendering):
    parameters = {"device": "mi300", "tokens": 12, "recipes": ["row"], "noise_runs": 1}
    shown = run_here(ROOT / "notebooks" / "model_drift.ipynb", parameters)
    tables = [data[outputs.METADATA] for _, data in shown if "csv" in data[outputs.METADATA]]
    quality, *_, logits = (pd.read_csv(io.StringIO(table["csv"])) for table in tables)
    assert quality.device.tolist() == ["mi300", "h100"] and (quality.kl > 0).all()
    assert logits.distance[0] == 0 and (logits.distance[1:] > 0).all()
    assert (logits.distance < 3 * logits.normwise).all() and (logits.normwise < 0.1).all()


# Each study, on the settings that take another of its branches. None is every study.
OWN_PROFILES = ("tf32", "bf16", "fp16", "fp32, fp64", "e4m3")
SETTINGS = [
    ({"device": "v100", "live": "cpu"}, None),
    ({"device": "rtx5090", "formats": ["float4_e2m1fn"], "lengths": [1], "length": 1}, None),
    ({"device": "b200"}, "method evidence fp8_scaling porting"),
    ({"device": "adreno"}, "method error_growth split_k int4_weights convolutions tensors"),
    ({"device": "kunlun"}, "method error_growth tensors conformance"),
    ({"device": "tf32"}, "method error_growth tf32 gradients int4_weights pytorch_cases tensors"),
    ({"device": "bf16"}, "gradients pytorch_cases convolutions"),
    ({"device": "fp16"}, "split_k evidence"),
    ({"device": "fp32, fp64"}, "method input_families split_k"),
    ({"device": "e4m3"}, "input_families fp8_scaling amax tensors"),
    ({"device": "l40s", "live": "cpu", "formats": ["float8_e4m3fn"]}, "fp8_scaling amax porting"),
    ({"device": "mi250", "formats": ["float32"], "inputs": ["positive"]}, "input_families tf32"),
    ({"device": "mi250"}, "method pytorch_cases gradients"),
]
IS_EXHAUSTIVE = bool(os.environ.get("GEMMLAB_EVERY_SETTING"))


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        pytest.param(path, settings, id=f"{path.stem}-{settings['device']}")
        for settings, names in SETTINGS
        for path in STUDIES
        if IS_EXHAUSTIVE or names is None or path.stem in names.split()
    ],
)
def test_prose_and_tables_stay_whole_on_other_devices(
    path, settings, tmp_path, small_cases, no_rendering
):
    if settings["device"] in OWN_PROFILES:  # as `probe --formats` writes it
        unit = f"{{formats: [{settings['device'].split(',')[0]}], instructions: x, rule: "
        unit += (
            "fma}" if "fp32" in settings["device"] else "align_floor, block: 8, alignment_bits: 24}"
        )
        double = ", {formats: fp64, accumulator: fp64, instructions: x, rule: fma}"
        units = unit + double * ("fp64" in settings["device"])
        (tmp_path / "p.yaml").write_text(f"name: own\ntitle: Own\nunits: [{units}]")
        settings = {"device": str(tmp_path / "p.yaml")}
    shown = run_here(path, TINY | settings)
    kinds = [data[outputs.MIME]["kind"] for data, _ in shown]
    if path.stem not in ("method", "evidence", "conformance"):
        assert kinds[0] in ("finding", "skip")
    prose = " ".join(data.get("text/markdown", "") for data, _ in shown)
    assert not re.search(r"\bnan\b|\bNone\b(?! exceeds)| –[ .,]|\bnone\b(?! of)", prose), prose
    if path.stem not in BESIDE_OTHER_DEVICES:
        assert not re.search("mi300|Instinct MI300", prose), prose
    assert ("measured" in prose) <= ("live" in settings)


def edited(name, old, new, parameters):
    """The tables of a shipped notebook, after one edit to its parameters cell."""
    notebook = read_notebook(ROOT / "notebooks" / f"{name}.ipynb")
    (cell,) = (c for c in notebook.content.cells if "parameters" in c.metadata.get("tags", ()))
    assert cell.source.count(old) == 1
    cell.source = cell.source.replace(old, new)
    # As in a report, every key of the parameter files is set.
    given = plan_job("h100", project=ROOT).notebook_parameters | TINY | parameters
    shown = [o for c in run_cells(notebook, given).cells for o in c.get("outputs", ())]
    assert [output.text for output in shown if "RuntimeWarning" in output.get("text", "")] == []
    saved = (output.metadata[outputs.METADATA] for output in shown if "data" in output)
    return {x["name"]: pd.read_csv(io.StringIO(x["csv"])) for x in saved if "csv" in x}


@pytest.mark.parametrize("name", ["error_growth", "input_families"])
def test_a_student_t_input_is_one_edit(name, no_rendering):
    new = 'lambda rng, shape: rng.standard_t(3, shape), "Student-t"'
    table = edited(name, '"positive"', new, {"formats": "fp32", "lengths": 130})[name]
    rng = np.random.default_rng([0, 130])
    a, b = rng.standard_t(3, (4, 130)), rng.standard_t(3, (130, 4))
    expected = gl.matmul(a, b, device="h100", dtype="fp32").errors().normwise
    assert table.normwise[table.input == "custom"].item() == pytest.approx(expected)
    assert "Student-t" in set(table.input)


@pytest.mark.parametrize(
    ("name", "table"), [("split_k", "split_k"), ("gradients", "fusion"), ("tf32", "tf32")]
)
def test_one_row_is_one_edit(name, table, no_rendering):
    assert set(edited(name, "\nm = None", "\nm = 1", {})[table].elements) == {TINY["size"]}


def test_interleaved_splits_are_one_edit(no_rendering):
    given = {"formats": "fp16", "split_length": 256}
    table = edited("split_k", 'order = "contiguous"', 'order = "interleaved"', given)
    table = table["split_k_accumulator"].query("splits == 2 and input == 'positive'")
    a, b = gl.draw("positive", (4, 256, 4), seed=0)
    ks = np.arange(256).reshape(2, 2, 64)
    halves = (
        gl.mma(a[:, k], b[k], device="h100", dtype="fp16") for k in ks.swapaxes(0, 1).reshape(2, -1)
    )
    by_hand = sum(half.values for half in halves)
    whole = gl.matmul(a, b, device="h100", dtype="fp16", out_dtype="fp32")
    assert table.normwise.item() == pytest.approx(whole.errors(by_hand).normwise)


def test_another_activation_is_one_edit(no_rendering):
    table = edited("gradients", '"bias": {}', '"mine": {"activation": "silu"}', {})["fusion"]
    errors = table.groupby("epilogue").normwise.apply(list)
    assert errors["mine"] == errors["bias, silu"] != errors["bias, gelu"]
