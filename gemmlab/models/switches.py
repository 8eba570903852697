"""torch's process-wide switches, which stay set from the first `emulate` block to the last."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


class Shared:
    """A change that the first block makes and the last one undoes, in whatever threads they run.

    `change` returns what undoes it.
    """

    def __init__(self, change: Callable[[], ExitStack]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._blocks = 0
        self._undo = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._blocks:
                self._undo = self._change()
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._undo.close()


def _set_all() -> ExitStack:
    with ExitStack() as undo:
        # These two paths hide a whole layer's products in one operator.
        mha, mkldnn = torch.backends.mha, torch.backends.mkldnn
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # type: ignore[assignment]

        # The compiler gives up for good on a function that it first meets under a dispatch mode.
        undo.enter_context(torch.compiler.set_stance("force_eager"))

        # Each dispatch mode saves and restores torch's global flags that say a mode is active.
        # This one is on no thread's stack: it only makes the last restoration the right one.
        outermost = undo.enter_context(TorchDispatchMode())
        _pop_mode()
        undo.callback(_push_mode, outermost)
        return undo.pop_all()


SWITCHES = Shared(_set_all)
