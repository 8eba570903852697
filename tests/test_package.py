"""The wheel, installed outside the checkout, and a user's own copy of the notebooks."""

import os
import subprocess
import sys

import nbformat
import pytest
import yaml

import gemmlab as gl
from gemmlab.cli import main

from projects import pdf_text
from support import ROOT

CACHED = """import gemmlab as gl
from numba.core.caching import Cache
from gemmlab.engines.cpu import machine_code
machine_code._store = Cache.save_overload = None  # which only a compilation calls
assert gl.matmul([3.0], [5.0], dtype="tf32", device="a100").values == 15
print(gl.__file__)"""


def test_a_read_only_install_of_the_wheel_makes_a_report_and_caches_its_kernels(tmp_path):
    pytest.importorskip("hatchling", reason="needs hatchling, from the dev extra")
    site, pip = tmp_path / "site é", [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, f"--wheel-dir={tmp_path}", ROOT], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    subprocess.run(
        [*pip, "install", *offline, "--no-compile", f"--target={site}", wheel], check=True
    )
    for marker in site.rglob("__init__.py"):
        (marker.parent / "__pycache__").touch()  # bars the folder even to root
    before = set(site.rglob("*"))

    def run(*command):
        own = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        env = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | own
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    flags = ["--device=a100", "--preset=quick", "--study=tf32"]
    run(site / "bin/gemmlab", "report", *flags, "--jobs=1")  # two would both compile the driver
    assert "What does turning TF32 on cost?" in pdf_text(tmp_path / "outputs/a100")[1]
    assert run(sys.executable, "-c", CACHED).startswith(str(site))
    run(site / "bin/gemmlab", "init", "mine")
    assert (tmp_path / "mine/params/presets/quick.yaml").is_file()
    assert set(site.rglob("*")) == before


def test_init_copies_the_project_and_a_plain_notebook_joins_the_report(
    tmp_path, monkeypatch, capsys, in_process
):
    folder = tmp_path / "mon étude"
    assert main(["init", str(folder)]) == 0
    for part in ("notebooks", "params"):
        assert {p.name for p in (folder / part).iterdir()} == {
            p.name for p in (ROOT / part).iterdir() if p.name[0] not in "._"
        }
    cell = nbformat.v4.new_code_cell("import gemmlab as gl\ngl.notebook.finding('Six, 六.')")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), folder / "notebooks/Mes idées.ipynb")
    (folder / "params/t4.yaml").write_text("studies: Mes idées.ipynb", "utf-8")
    monkeypatch.chdir(folder)
    assert main(["report", "--device=t4"]) == 0
    assert "Mes idées Six" in pdf_text(folder / "outputs/t4")[1].replace("2 Mes", "Mes")
    assert "no font of the report has 六 (U+516D)" in capsys.readouterr().err
    assert main(["init", str(folder)]) == 2
    assert "idées" in (folder / "params/t4.yaml").read_text("utf-8")


def test_the_citation_has_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == gl.__version__
