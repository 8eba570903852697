import shutil

import pytest

from in_process import execute
from projects import write_notebook
from support import ROOT


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "my {étude} project"
    shutil.copytree(ROOT / "params", root / "params")
    (root / "notebooks").mkdir()
    for name in ("method", "evidence", "mine"):
        write_notebook(root / "notebooks" / f"{name}.ipynb", name)
    return root


@pytest.fixture
def in_process(monkeypatch):
    """`gemmlab report` runs its notebooks in this process. Its folders and its cache are real."""
    monkeypatch.setattr("gemmlab.report.tasks.execute", execute)
