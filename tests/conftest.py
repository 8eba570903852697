"""Fixtures import the report's helpers themselves, as a GPU node lacks their packages."""

import io
import shutil

import pytest
from matplotlib.figure import Figure

from gemmlab.validation.upstream import clml, integer_weights, pytorch

from support import ROOT


@pytest.fixture
def project(tmp_path):
    from projects import write_notebook

    root = tmp_path / "my {étude} project"
    shutil.copytree(ROOT / "params", root / "params")
    (root / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks" / "references.bib", root / "notebooks")
    for name in ("method", "evidence", "mine"):
        write_notebook(root / "notebooks" / f"{name}.ipynb", name)
    return root


@pytest.fixture
def earlier(project):
    """The folder of an earlier report, with a file of the user's in it."""
    from projects import write_report

    write_report(folder := project / "out" / "h100")
    (folder / "notes.txt").write_text("earlier")
    return folder


@pytest.fixture
def shown(monkeypatch):
    """What `gemmlab.notebook` gives the report for each output, captions aside."""
    payloads = []

    def display(data, metadata, raw):
        if payload := metadata["gemmlab"]:
            payloads.append(payload)

    monkeypatch.setattr("gemmlab.notebook.outputs.display", display)
    return payloads


@pytest.fixture
def in_process(monkeypatch):
    """`gemmlab report` runs its notebooks in this process. Its folders and its cache are real."""
    from in_process import execute

    monkeypatch.setattr("gemmlab.report.tasks.execute", execute)
    monkeypatch.setattr("gemmlab.report.kernel.warm_up", lambda threads: None)


@pytest.fixture
def small_cases(monkeypatch):
    """A selection of the upstream cases, without the large ones."""
    monkeypatch.setattr(pytorch, "CASES", [c for c in pytorch.CASES if len(c.shape) <= 11])
    for name in ("MIXED_TYPE_CASES", "ADRENO_CASES"):
        monkeypatch.setattr(integer_weights, name, getattr(integer_weights, name)[::19])
    monkeypatch.setattr(clml, "CASES", clml.CASES[4::7])


@pytest.fixture
def no_rendering(monkeypatch):
    """Figures are built, and saved as one blank page. Rendering is most of a small study's time."""
    page = io.BytesIO()
    Figure(figsize=(6, 1)).savefig(page, format="pdf")
    monkeypatch.setattr("gemmlab.notebook.outputs.render", lambda *_, **__: [page.getvalue()] * 2)
