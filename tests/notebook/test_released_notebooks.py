"""The notebooks that `gemmlab init` copied from the first release still run."""

import functools

import nbformat
import pytest
import yaml

import gemmlab as gl
from gemmlab.notebook import outputs
from gemmlab.report.notebooks import read_notebook

from in_process import run_cells
from projects import TINY
from support import ROOT

RELEASED = yaml.safe_load((ROOT / "tests/data/v1/notebooks.yaml").read_text("utf-8"))
WITHOUT_A_FINDING = ("method", "evidence", "conformance", "tour")
# These pass no evidence for one output each, which is then marked "not stated", with a warning.
UNSTATED = {"fp8_scaling": ["table fp8_quantisation"], "int4_weights": ["figure int4_groups"]}


@pytest.fixture
def short_studies(monkeypatch):
    """Small values for the sizes that the notebooks leave to the functions' defaults."""
    for name, sizes in {
        "amax_sweep": {"levels": [2.0**-40, 0.25, 4]},
        "amax_bias_case": {"trials": 3},
    }.items():
        monkeypatch.setattr(gl.studies, name, functools.partial(getattr(gl.studies, name), **sizes))


def kinds_shown(name, parameters, folder):
    """The kind of each output of a released notebook. It may warn only as UNSTATED says."""
    new, code = nbformat.v4, RELEASED[name]
    first = new.new_code_cell(code["parameters"], metadata={"tags": ["parameters"]})
    cells = [first, *map(new.new_code_cell, code["cells"])]
    nbformat.write(new.new_notebook(cells=cells), path := folder / f"{name}.ipynb")
    shown = [o for cell in run_cells(read_notebook(path), parameters).cells for o in cell.outputs]
    warnings = [output.text for output in shown if "RuntimeWarning" in output.get("text", "")]
    causes = [text.partition(" is not stated")[0] for text in warnings]
    assert causes == [f"RuntimeWarning: the evidence for the {x}" for x in UNSTATED.get(name, ())]
    return [output.data[outputs.MIME]["kind"] for output in shown if "data" in output]


@pytest.mark.parametrize("name", [name for name in RELEASED if name != "model_drift"])
def test_a_released_notebook_runs(name, tmp_path, small_cases, short_studies, no_rendering):
    kinds = kinds_shown(name, TINY, tmp_path)
    assert {"table", "figure"} & set(kinds) and "skip" not in kinds
    assert name in WITHOUT_A_FINDING or kinds[0] == "finding"


def test_the_cells_after_a_skip_still_run_under_their_guards(tmp_path):
    assert kinds_shown("amax", TINY | {"device": "a100"}, tmp_path) == ["skip"]


@pytest.mark.network
def test_the_released_model_drift_runs(distilgpt2, tmp_path, no_rendering):
    parameters = {"model_name": distilgpt2, "profiles": ["h100", "mi300"], "tokens": 2}
    kinds = kinds_shown("model_drift", parameters, tmp_path)
    assert kinds[0] == "finding" and {"figure", "table"} <= set(kinds)
