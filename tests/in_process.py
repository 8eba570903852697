"""Run notebooks in the test's own process: no kernel starts, and monkeypatches hold."""

import contextlib
import copy
import threading
import warnings
from unittest import mock

import nbformat

from gemmlab.errors import ReportError
from gemmlab.notebook import outputs
from gemmlab.notebook.stopping import NotApplicable

_ONE_AT_A_TIME = threading.Lock()


def run_cells(notebook, parameters):
    """A copy of the notebook, with what `gemmlab.notebook` showed and any warnings as outputs."""
    executed, namespace = copy.deepcopy(notebook.content), {}
    given = {key: value for key, value in parameters.items() if key in notebook.parameters}
    code_cells = [(n, c) for n, c in enumerate(executed.cells, 1) if c.cell_type == "code"]
    for _, cell in code_cells:
        cell.outputs = []
    for number, cell in code_cells:
        with _collecting(cell.outputs):
            try:
                exec(cell.source, namespace)
            except NotApplicable:
                break
            except Exception as error:
                place = f"{notebook.path.name}, cell {number}"
                raise ReportError(f"{place}: {type(error).__name__}: {error}") from error
        if "parameters" in cell.metadata.get("tags", ()):
            namespace.update(given)
    return executed


def execute(notebook, parameters, saved, threads=None, stop=None):
    """Stands in for `gemmlab.report.notebooks.execute`."""
    with _ONE_AT_A_TIME, contextlib.chdir(notebook.path.parent):
        nbformat.write(executed := run_cells(notebook, parameters), saved)
    return executed


@contextlib.contextmanager
def _collecting(shown):
    def display(data, metadata, raw):
        shown.append(nbformat.v4.new_output("display_data", data, metadata=metadata))

    with mock.patch.object(outputs, "display", display), warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always", RuntimeWarning)
        yield
    for warning in w:
        text = f"{warning.category.__name__}: {warning.message}\n"
        shown.append(nbformat.v4.new_output("stream", name="stderr", text=text))
