"""Choose the notebooks of a report or a paper, and their order."""

from pathlib import Path

from gemmlab.errors import InputError, choose
from gemmlab.report.notebooks import Notebook, read_notebook
from gemmlab.report.parameters import Parameters

OPENING, APPENDICES = "method", ("conformance", "evidence")  # the last is in every report
COMPARISON, NEEDS_TENSORS, TAKES_CHECKPOINT = "comparison", "tensors", "int4_weights"


def read_studies(folder: Path, names: list[str]) -> list[Notebook]:
    available = sorted(path.stem for path in folder.glob("*.ipynb"))
    stems = (choose("study", name.removesuffix(".ipynb"), available) for name in names)
    return [read_notebook(folder / f"{stem}.ipynb") for stem in dict.fromkeys(stems)]


def chapters(folder: Path, given: Parameters) -> list[Notebook]:
    """A report has the method, the studies and the appendices. A paper has the studies alone."""
    studies = [notebook.name for notebook in read_studies(folder, list(given.studies))]
    if not given.tensors:
        if studies == [NEEDS_TENSORS]:
            raise InputError("the study tensors needs a file: add --tensors (TENSORS= in make)")
        studies = [name for name in studies if name != NEEDS_TENSORS]
    if given.layout == "paper":
        return read_studies(folder, studies)
    if given.tensors:
        studies.append(NEEDS_TENSORS)
    if given.checkpoint:
        studies.append(TAKES_CHECKPOINT)
    middle = [name for name in studies if name not in (OPENING, *APPENDICES)]
    last = [name for name in APPENDICES if name in (*studies, APPENDICES[-1])]
    return read_studies(folder, [OPENING, *middle, *last])


def compares_devices(notebook: Notebook) -> bool:
    return "devices" in notebook.parameters
