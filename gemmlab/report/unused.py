"""Find what a report is told and would ignore, and results that are not its device's."""

import ast
from collections.abc import Collection, Iterator
from functools import cache
from typing import TYPE_CHECKING

from IPython.core.inputtransformer2 import TransformerManager

from gemmlab.errors import plain_name
from gemmlab.report.chapters import Chapter
from gemmlab.report.notebooks import Notebook
from gemmlab.report.parameters import FOR_THE_REPORT

if TYPE_CHECKING:
    from gemmlab.report.job import Job

_NAME_DEVICES = ("device", "devices")
_NOT_VARIABLES = {"gl", "gemmlab", "range", "list", "str", "int"}


def unused_parameters(job: "Job", asked: Collection[str]) -> Iterator[str]:
    """Warnings for the keys that do not reach a study. The user has set those that are `asked`."""
    given = job.parameters
    keys = [key for key in job.notebook_parameters if key not in FOR_THE_REPORT]
    wanted = [key for key in keys if plain_name(key) in asked or (key == "live" and job.live)]
    taken = {name for notebook in job.notebooks for name in notebook.parameters}
    if unused := [key for key in wanted if key not in {*taken, *_NAME_DEVICES}]:
        yield f"no study of this report takes {', '.join(unused)}, so it is not used"
    if not given.checkpoint and (given.gptq_version or given.wrap_zeros is not None):
        yield "gptq_version and wrap_zeros describe a checkpoint, and none is given"
    yield from _fixed_keys(keys, job.notebooks)


def _fixed_keys(keys: Collection[str], notebooks: list[Notebook]) -> Iterator[str]:
    """A warning for each key that a notebook sets for itself, outside its parameters cell."""
    for notebook in notebooks:
        for number, cell in enumerate(notebook.content.cells, 1):
            if cell.cell_type == "code" and "parameters" not in cell.metadata.get("tags", ()):
                for name in _fixed_names(cell.source):
                    if name in keys:
                        yield (
                            f"{notebook.path.name}, cell {number} sets `{name}` itself, so the "
                            f"report's {name} does not reach it. Set it only in a cell with the "
                            "tag `parameters` (in JupyterLab: Property Inspector, Add Tag)"
                        )


def other_devices(job: "Job", chapters: list[Chapter]) -> Iterator[str]:
    """A warning for each chapter whose captions name devices, but never one of the report's."""
    own = {other.device.name for other in job.others or [job]}
    own |= {job.live.name} if job.live else set()
    for chapter in chapters:
        shown = [name for block in chapter.blocks for name in block.payload.get("devices", ())]
        if shown and not own & {name.partition(" (")[0] for name in shown}:
            yield (
                f"{chapter.name}.ipynb shows {', '.join(dict.fromkeys(shown))}, in a report on "
                f"{', '.join(sorted(own))}. To follow the report, take `device` from a cell with "
                "the tag `parameters`"
            )


@cache  # a report on many devices asks of the same cells again
def _fixed_names(source: str) -> tuple[str, ...]:
    """The names that a cell's top level sets to a value that depends on no other variable."""
    try:
        statements = ast.parse(TransformerManager().transform_cell(source)).body
    except SyntaxError:  # running the cell will report it
        return ()
    fixed: list[str] = []
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            if all(name.id in _NOT_VARIABLES for name in names if isinstance(name.ctx, ast.Load)):
                fixed += [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return tuple(fixed)
