"""Find out whether gemmlab runs in a Jupyter kernel, and whether a person is watching it."""

import sys
from typing import Any


def kernel_shell() -> Any:
    """The IPython shell of the kernel that this process is, or None. It imports nothing."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def is_attended(shell: Any) -> bool:
    """A front end such as JupyterLab offers to answer `input()`. papermill and nbval do not."""
    return bool(shell.kernel.get_parent().get("content", {}).get("allow_stdin"))
