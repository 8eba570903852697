"""The context manager, and the dispatch mode behind it."""

import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any, Self

import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmlab.compiling import uninterrupted
from gemmlab.devices.device import Device
from gemmlab.errors import GemmlabError, InputError, NotModelledError, RefusedError, warn
from gemmlab.formats.records import TF32
from gemmlab.models.calls import CALLS
from gemmlab.models.layers import Layers
from gemmlab.models.resident import resident_values
from gemmlab.models.switches import SWITCHES
from gemmlab.models.targets import find_targets, write
from gemmlab.ops.convolution import conv2d, conv_transpose2d
from gemmlab.ops.dispatch import DeviceLike, resolve
from gemmlab.ops.operands import read_flag
from gemmlab.ops.options import ScheduleLike
from gemmlab.ops.result import Result
from gemmlab.ops.scaled import scaled_mm
from gemmlab.ops.unused import read_schedule
from gemmlab.program.schedule import in_effect

# Operators that multiply matrices inside, by the words of their names.
_MULTIPLIES = re.compile(
    r"(^|_)(\w{0,5}mm|\w*matmul|\w*gemm|\w{0,5}mv|v?dot|conv(olution|\dd)?|attention|\w*linear"
    r"|rnn|lstm|gru|transformer|cdist|euclidean|matrix_exp|linalg(?!_(vector_norm|cross))"
    r"|cholesky|triangular_solve|lu_solve|ormqr|geqrf|affine_grid|to_mkldnn)(_|$)"
)
_LOOKS_SO_ONLY = re.compile(r"upsample|_choice$|_fused_(lstm|gru)_cell|check_errors")
_HOLD_NO_PRODUCTS = ("prim", "prims", "profiler", "c10d", "_c10d_functional")
_MEASURES = ("normwise", "componentwise_max", "bias", "ulp_max", "nonfinite_mismatches")
_LOG_COLUMNS = [
    "layer",
    "pass",
    "operator",
    "format",
    "batch",
    "m",
    "k",
    "n",
    *_MEASURES,
    "evidence",
]


class _OpenBlocks(threading.local):
    """One thread's blocks: how to end each, and the count of products when it began."""

    def __init__(self) -> None:
        self.blocks: list[tuple[ExitStack, int]] = []


class Emulation:
    """What `gl.emulate` returns. Its tables grow while its `with` block runs.

    `products` counts the products that were emulated.
    """

    def __init__(self, device: Device, log: bool, schedule: ScheduleLike) -> None:
        self.device, self.products = device, 0
        self._schedule = None if schedule is None else in_effect(read_schedule(schedule))
        self._rows: list[list[Any]] = []
        self._missed: Counter[tuple[str, str]] = Counter()
        self._keeps_log = log
        self._layers = Layers()
        self._open = _OpenBlocks()

    @property
    def log(self) -> pd.DataFrame:
        """Each product's layer, pass, size and errors, against its own operands' exact product."""
        if not self._keeps_log:
            raise InputError("no log was kept: pass log=True to gl.emulate")
        return pd.DataFrame(self._rows, columns=_LOG_COLUMNS)

    @property
    def not_emulated(self) -> pd.DataFrame:
        """The operators that multiplied matrices with torch's own kernels, why, and how often."""
        rows = [(*key, count) for key, count in self._missed.items()]
        return pd.DataFrame(rows, columns=["operator", "reason", "calls"])

    def __enter__(self) -> Self:
        with uninterrupted():
            import_module("torch._dynamo")  # which takes seconds, and any dispatch mode needs
        self._begin()
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        products_before = self._end()
        if kind is not None or self._open.blocks:
            return
        if self._missed:
            names = ", ".join(dict.fromkeys(name for name, _ in self._missed))
            warn(f"not emulated as {self.device.name}: {names}. See not_emulated for the reasons")
        elif self.products == products_before:
            warn(
                f"nothing was emulated as {self.device.name}: no matrix product was computed in "
                "this block. Those of other threads, of inner blocks and of code that bypasses "
                "torch's dispatcher are not seen"
            )

    # The compiler's stance cannot be set while it is at work. Unlike torch.compiler.disable, this
    # decorator does not import it.
    @torch._disable_dynamo
    def _begin(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(SWITCHES.held())
            if self._keeps_log:
                stack.enter_context(self._layers.hooks.held())
            stack.enter_context(_Mode(self))
            self._open.blocks.append((stack.pop_all(), self.products))

    @torch._disable_dynamo
    def _end(self) -> int:
        stack, products_before = self._open.blocks.pop()
        stack.close()
        return products_before

    def __repr__(self) -> str:
        return (
            f"<emulation of {self.device.title}: {self.products} products emulated, "
            f"{self._missed.total()} not>"
        )

    def _run(
        self,
        name: str,
        rows: list[list[Any]],
        operator: Callable[..., Result],
        *operands: Any,
        **options: Any,
    ) -> Any:
        """One product's values. Its row of the log, empty if none is kept, joins `rows`."""
        is_backward = torch._C._current_graph_task_id() != -1
        if operator is not scaled_mm:
            options |= self._flags(operator, operands, options.get("out_dtype"), is_backward)
        if not self._keeps_log:
            values = resident_values(operator, operands, options, self.device, self._schedule)
            if values is not None:
                rows.append([])
                return values
        result = operator(*operands, device=self.device, schedule=self._schedule, **options)
        row = []
        if self._keeps_log:
            errors, gemm = result.errors(), result.plan["lowering"]["gemms"][0]
            fmt = result.plan["operands"]["a"]["format"]
            place = *self._layers.current(), name, fmt, *gemm.values()
            row = [*place, *(errors[key] for key in _MEASURES), result.evidence]
        rows.append(row)
        return result.values

    def _count(self, rows: list[list[Any]]) -> None:
        self.products += len(rows)
        if self._keeps_log:
            self._rows += rows

    def _flags(
        self, operator: Any, operands: tuple[Any, ...], output: object, is_backward: bool
    ) -> dict[str, Any]:
        """The options that torch's settings amount to on this device."""
        backends: Any = torch.backends
        library, types = self.device.profile.library, {x.dtype for x in operands if x is not None}
        convolves = operator in (conv2d, conv_transpose2d)
        setting = backends.cudnn.conv if convolves else backends.cuda.matmul
        options: dict[str, Any] = {}
        if types == {torch.float32} and TF32.name in self.device.formats:
            options["dtype"] = TF32 if setting.fp32_precision == "tf32" else None
        if operands[1].dtype == torch.float16:
            is_asked = not convolves and backends.cuda.matmul.allow_fp16_accumulation
            if is_asked and library.float16_accumulation and output in (None, torch.float16):
                options["accumulate"] = "float16"
            for mode in library.modes:
                if is_backward and mode.in_torch_backward and "float16" in mode.formats:
                    options["mode"] = mode.name
        return options


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, emulation: Emulation) -> None:
        super().__init__()
        self.emulation = emulation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_composite, multiplies) = kwargs or {}, _classify(func)
        if not (multiplies or is_composite):
            return func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) for x in tensors):
            return NotImplemented  # the subclass unwraps itself, and its products come back here
        if is_composite and not any(x.is_nested for x in tensors):
            with self:  # in inference mode, linear and matmul arrive whole
                return func.decompose(*args, **kwargs)
        if not multiplies:
            return func(*args, **kwargs)
        with _disable_current_modes():
            if any(x.is_meta for x in tensors):
                return func(*args, **kwargs)
            try:
                return self._emulate(func, name, args, kwargs, tensors)
            except GemmlabError as error:
                failure = error
            values = func(*args, **kwargs)  # a malformed call raises torch's own error
            if isinstance(failure, RefusedError):
                raise failure
            self.emulation._missed[name, str(failure).partition(". Choose from")[0]] += 1
            return values

    def _emulate(self, func: Any, name: str, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        if "::" in name:
            raise NotModelledError("gemmlab does not see inside it, and it may hold products")
        if name == "to_mkldnn":
            raise NotModelledError("products on oneDNN's tensors may bypass torch's dispatcher")
        if name not in CALLS:
            raise NotModelledError("gemmlab has no model of this operator")
        if not all(
            x.is_floating_point() and x.layout == torch.strided and not x.is_nested for x in tensors
        ):
            raise NotModelledError("its operands are not dense floating point")
        targets = find_targets(func, args, kwargs)
        options = {key: value for key, value in kwargs.items() if key not in targets}
        rows: list[list[Any]] = []
        values = CALLS[name](partial(self.emulation._run, name, rows), *args, **options)
        if targets:
            values = write(values, targets, partial(func, *args, **kwargs))
        else:
            values = tree_map_only(torch.Tensor, lambda x: x.to(tensors[0].device), values)
        self.emulation._count(rows)  # only now is it sure that their values are used
        return values


@cache
def _classify(func: Any) -> tuple[str, bool, bool]:
    """An operator's name, whether it is made of other operators, and whether it multiplies."""
    if isinstance(func, torch._ops.HigherOrderOperator):
        return f"higher_order::{func.name()}", False, True
    name = func.overloadpacket.__name__.removesuffix("_")
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_composite = (
        torch._C._dispatch_has_kernel(func.name())
        and has_kernel("CompositeImplicitAutograd")
        and not any(map(has_kernel, ("CPU", "CompositeExplicitAutograd")))
    )
    if func.namespace != "aten":
        return func.name(), is_composite, func.namespace not in _HOLD_NO_PRODUCTS
    multiplies = bool(_MULTIPLIES.search(name)) and not _LOOKS_SO_ONLY.search(name)
    return name, is_composite, multiplies


def emulate(device: DeviceLike, *, log: bool = False, schedule: ScheduleLike = None) -> Emulation:
    """A context in which torch's matrix products give what this device would, in this thread.

    That covers mm, addmm, bmm, baddbmm and all that is made of them, the scaled matmul, one- and
    two-dimensional convolutions and attention on CPU tensors, forward and backward. Autocast and
    torch's flags for TF32 and float16 accumulation count. All else runs on torch's own kernels; any
    matrix product among it is listed in `not_emulated`, with a warning at the end. A block that
    emulates nothing warns too. A call that the device's library refuses raises RefusedError.

    While any block is open, torch.compile runs eagerly, and oneDNN and the transformer's fast path
    are off, in all threads.

    Parameters
    ----------
    device : str, path or device
        An emulated one: a name in `gl.devices()`, or a profile's file.
    log : bool
        Keep every product's errors, at several times the cost.
    schedule : Schedule, dict or str, optional
        For every product, as for `matmul`.

    Returns
    -------
    Emulation
        The context manager. It has the count `products`, and the tables `not_emulated` and `log`.
    """
    target = resolve(device)
    if not isinstance(target, Device):
        raise InputError("emulate takes an emulated device: on a live one, just run the program")
    return Emulation(target, read_flag(log, "log"), schedule)
