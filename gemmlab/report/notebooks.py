"""Read a notebook, and execute it with papermill in this interpreter."""

import ast
import copy
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from papermill.translators import PythonTranslator, papermill_translators

from gemmlab.devices.registry import OnEngine
from gemmlab.errors import InputError, ReportError, first_line
from gemmlab.notebook.outputs import is_stopped

_THREAD_LIMITS = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# glibc would hand each freed array back to the system, which clears the pages again for the next.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
}
# Python's collector would spend seconds on torch's objects, as they load and again at exit. And
# tornado would log a traceback for a message that arrives while the kernel shuts down.
_START_KERNEL = """
import atexit, gc, sys
sys.path = [folder for folder in sys.path if folder]  # IPython adds the notebook's own, later
import logging
from ipykernel.kernelapp import launch_new_instance
gc.set_threshold(50_000)
atexit.register(lambda: (gc.collect(), gc.freeze()))
logging.getLogger("tornado").setLevel(logging.CRITICAL)
launch_new_instance()
"""


@dataclass(frozen=True)
class Notebook:
    path: Path
    content: Any
    # The names that its cell tagged "parameters" assigns, with their values if those are constants.
    parameters: dict[str, Any]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def sha256(self) -> str:
        """Of the author's cells alone, so that outputs and injected parameters do not count."""
        cells = [(c.cell_type, c.source, c.metadata.get("tags", [])) for c in self.content.cells]
        cells = [cell for cell in cells if "injected-parameters" not in cell[2]]
        return hashlib.sha256(repr(cells).encode()).hexdigest()


class Interrupted(ReportError):
    """The user stopped the run."""

    exit_status = 130


class _OwnKernel(AsyncKernelManager):
    """Launches this interpreter, whatever "python3" kernel the user has installed."""

    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, "-c", _START_KERNEL, "-f", "{connection_file}"]
        argv.append("--log-level=CRITICAL")  # a cell's errors are reported from the notebook
        argv.append("--HistoryManager.enabled=False")
        return KernelSpec(argv=argv, language="python", display_name="gemmlab")


class _Translator(PythonTranslator):
    """Writes the cell of injected parameters, in which a device's name keeps its engine."""

    @classmethod
    def translate_str(cls, val: str) -> str:
        text = super().translate_str(str(val))
        return f'OnEngine({text}, "{val.engine}")' if isinstance(val, OnEngine) else text

    @classmethod
    def codify(cls, parameters: dict[str, Any], comment: str = "Parameters") -> str:
        code = super().codify(parameters, comment)
        needs_import = "OnEngine(" in code
        return f"from {OnEngine.__module__} import OnEngine\n\n{code}" if needs_import else code


papermill_translators.register("python3", _Translator)  # by the kernel's name


def read_notebook(path: Path) -> Notebook:
    try:
        content = nbformat.read(path, as_version=4)
    except Exception as error:  # nbformat has no one error for a damaged file
        raise InputError(f"cannot read the notebook {path}: {first_line(error)}") from None
    parameters: dict[str, Any] = {}
    for cell in content.cells:
        if cell.cell_type == "code" and "parameters" in cell.metadata.get("tags", ()):
            try:
                parameters |= dict(_assignments(ast.parse(cell.source)))
            except SyntaxError as error:
                raise InputError(f"{path}, parameters cell: {error}") from None
    return Notebook(path, content, parameters)


def _assignments(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """The names that are set outside any function or comprehension."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id, None
    elif not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _assignments(child)
    if isinstance(node, ast.Assign):
        names = (target.id for target in node.targets if isinstance(target, ast.Name))
        with suppress(ValueError, TypeError):
            yield from dict.fromkeys(names, ast.literal_eval(node.value)).items()


class Stop:
    """Lets one thread end the notebooks that others are running."""

    def __init__(self) -> None:
        self.is_set = False
        self.kernels: list[AsyncKernelManager] = []

    def set(self) -> None:
        self.is_set = True
        for kernel in self.kernels:
            if process := getattr(kernel.provisioner, "process", None):
                process.kill()


def execute(
    notebook: Notebook,
    parameters: dict[str, Any],
    saved: Path,
    threads: int | None = None,
    stop: Stop | None = None,
) -> Any:
    """Run every cell in a kernel of `threads` threads, saving the notebook as it goes."""
    stop = stop or Stop()
    kernels = stop.kernels
    limits = dict.fromkeys(_THREAD_LIMITS, str(threads)) if threads else {}
    place = f"{notebook.path.name}, before its first cell"

    def starting(cell: Any, cell_index: int) -> None:
        nonlocal place
        own = [c.get("id") for c in notebook.content.cells]
        if cell.cell_type == "code" and cell.get("id") in own:
            number = own.index(cell.id) + 1
            place = (
                f"{notebook.path.name}, cell {number} ({first_line(Exception(cell.source))[:60]})"
            )
        if stop.is_set:
            stop.set()  # this kernel may have started since

    content = copy.deepcopy(notebook.content)
    for cell in content.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as private:

        class Kernel(_OwnKernel):
            def __init__(self, **options: Any) -> None:
                # Sockets in a private folder, where the system has them, instead of open ports.
                address = {"transport": "ipc", "ip": f"{private}/k"}
                usable = os.name == "posix" and len(os.fsencode(private)) < 90
                super().__init__(**options, **(address if usable else {}))
                kernels.append(self)

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                # papermill would change the folder of the whole process, under the other threads.
                environment = _KEEP_FREED_MEMORY | os.environ | limits
                own = {"cwd": str(notebook.path.parent), "env": environment}
                await super().start_kernel(**options | own)

        try:
            executed = papermill.execute_notebook(
                content,
                str(saved).replace("{", "{{").replace("}", "}}"),  # papermill formats its paths
                parameters={k: v for k, v in parameters.items() if k in notebook.parameters},
                kernel_name="python3",
                language="python",
                kernel_manager_class=Kernel,
                progress_bar=False,
                on_cell_start=starting,
            )
        except (KeyboardInterrupt, RuntimeError) as error:
            if stop.is_set or isinstance(error, KeyboardInterrupt):
                raise Interrupted(f"interrupted in {place}") from None
            raise ReportError(f"{place}: the kernel died, perhaps for lack of memory") from None
        except papermill.PapermillExecutionError as error:
            raise ReportError(
                f"{place}: {error.ename}: {first_line(Exception(error.evalue))}"
            ) from None

    # papermill returns normally after sys.exit(0), and after an interrupt in some versions.
    for cell in executed.cells:
        if cell.cell_type == "code" and cell.source.strip():
            if is_stopped(cell):
                break
            failed = any(output.output_type == "error" for output in cell.outputs)
            if failed or cell.execution_count is None:
                raise ReportError(f"{place}: the notebook stopped here, before its end")
    return executed
