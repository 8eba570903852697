"""Tell which module of a model a product belongs to, forward and backward."""

import threading
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules import module as hooks

from gemmlab.models.switches import Shared


class _Running(threading.local):
    """The modules that one thread is inside, outermost first."""

    def __init__(self) -> None:
        self.names: list[str] = []


class Layers:
    def __init__(self) -> None:
        self._names: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._thread = _Running()
        self._by_node: dict[int, str] = {}
        self.hooks = Shared(self._add_hooks)

    def current(self) -> tuple[str, str]:
        """The layer and the pass of the operator that is running."""
        node = torch._C._current_autograd_node()
        if node is not None and not self._thread.names:
            return self._by_node.get(node._sequence_nr(), ""), "backward"
        layer = self._thread.names[-1] if self._thread.names else ""
        # Autograd numbers an operator's backward node just before the operator runs.
        self._by_node[torch.autograd._get_sequence_nr() - 1] = layer
        return layer, "forward" if node is None else "recomputed"

    def _add_hooks(self) -> ExitStack:
        undo = ExitStack()
        undo.enter_context(hooks.register_module_forward_pre_hook(self._enter))
        undo.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))
        return undo

    def _enter(self, module: torch.nn.Module, inputs: Any) -> None:
        if module not in self._names:
            prefix = ".".join([*self._thread.names[-1:], type(module).__name__])
            for name, inner in module.named_modules(prefix=prefix):
                self._names.setdefault(inner, name)
        self._thread.names.append(self._names[module])

    def _leave(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        del self._thread.names[-1:]
