"""Answer Tab on gemmlab's modules in a notebook, without loading what they name.

JupyterLab drops an answer that takes over a second. Jedi, IPython's completer, reads every name to
learn its type, and so would wait for torch to load.
"""

import ast
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from gemmlab.jupyter import kernel_shell


def offer_names(modules: list[str]) -> None:
    """In a kernel, complete these modules' names from their `__all__`. The rest is left to Jedi."""
    shell = kernel_shell()
    if not shell:
        return
    from IPython.core.completer import SimpleCompletion, context_matcher

    @context_matcher(identifier="gemmlab")
    def match(context: Any) -> Any:
        owner, _, typed = context.token.rpartition(".")
        variable, *attributes = owner.split(".")
        value = shell.user_ns.get(variable)
        module = ".".join([value.__name__, *attributes]) if type(value) is ModuleType else None
        names = _exported(module) if module in modules else []
        completions = [
            SimpleCompletion(name, type="module" if f"{module}.{name}" in modules else _kind(name))
            for name in names
            if name.startswith(typed)
        ]
        return {"completions": completions, "matched_fragment": typed, "suppress": True}

    matchers = shell.Completer.custom_matchers
    # Once only, also after a reload of gemmlab.
    matchers[:] = [m for m in matchers if getattr(m, "matcher_identifier", "") != "gemmlab"]
    matchers.append(match)


def _kind(name: str) -> str:
    return "class" if name[0].isupper() else "function"


def _exported(module: str) -> list[str]:
    """A module's `__all__`, read from its source unless it is loaded."""
    if module in sys.modules:
        return sys.modules[module].__all__
    spec: Any = find_spec(module)
    for statement in ast.parse(spec.loader.get_source(module)).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            return ast.literal_eval(statement.value)
    return []
