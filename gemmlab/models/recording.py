"""Keep what each module of a model took and gave, and run the same calls again."""

import copy
import dataclasses
import math
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from gemmlab.checking.steps import HALVES, coarsest, is_real, name_of
from gemmlab.errors import InputError, first_line
from gemmlab.limits import require_room
from gemmlab.ops.result import watching

ROOT = "(model)"  # torch calls it "", which would read as no layer at all
OUTPUT = "output 0"
COLUMNS = ["layer", "dtype", "shape", "amax", "nonfinite", "overflowed"]
_NOTHING = torch.empty(0)
_SEED = 0x5EED7ACE  # of dropout in a replay, which must not by chance be the run's own
_BYTES_A_WEIGHT = 32  # in a replay, with its float64 shadows

Tensors = dict[str, Tensor]
Watcher = Callable[..., Any]  # of the layer's name, the call, and its arguments


class Call(NamedTuple):
    layer: str
    tensors: Tensors  # by their place among the arguments or the outputs
    step: int = 0  # the count of outermost calls that began before it


def layers_of(model: nn.Module) -> dict[nn.Module, str]:
    return {module: name or ROOT for name, module in model.named_modules()}


def tensors_in(x: Any) -> Tensors:
    """The dense, real tensors in tuples, lists, dicts and dataclasses. Floats come first."""
    found: list[Tensor] = []
    for leaf in tree_leaves(x):
        if dataclasses.is_dataclass(type(leaf)):
            found += tensors_in([getattr(leaf, f.name) for f in dataclasses.fields(leaf)]).values()
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            is_odd = leaf.is_nested or leaf.is_meta or leaf.is_complex() or leaf.is_quantized
            found += [] if is_odd else [leaf]
    found.sort(key=lambda tensor: not tensor.is_floating_point())
    return {f"output {i}": tensor for i, tensor in enumerate(found)}


def arguments_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensors:
    found: Tensors = {}
    for name, value in [*enumerate(args), *kwargs.items()]:
        for i, x in enumerate(tensors_in(value).values()):
            found[f"tensor {i} of argument {name}" if i else f"argument {name}"] = x
    return found


_WATCHERS: list[tuple[dict[nn.Module, str], int, Watcher]] = []
_LOCK, _PLAIN_CALL = threading.Lock(), nn.Module._call_impl


@contextmanager
def _watching_layers(layers: dict[nn.Module, str], watcher: Watcher) -> Iterator[None]:
    """Pass this thread's calls of these modules through `watcher`.

    A hook would turn off the transformer's fast path, and go with each copy of the model.
    """
    with _LOCK:
        _WATCHERS.append(entry := (layers, threading.get_ident(), watcher))
        nn.Module._call_impl = _watched_call  # type: ignore[assignment]
    try:
        yield
    finally:
        with _LOCK:
            _WATCHERS.remove(entry)
            if not _WATCHERS:
                nn.Module._call_impl = _PLAIN_CALL  # type: ignore[method-assign]


def _watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call = partial(_PLAIN_CALL, module)
    if not torch.compiler.is_compiling() and torch._C._current_autograd_node() is None:
        for layers, thread, watcher in list(_WATCHERS):
            if module in layers and thread == threading.get_ident():
                call = partial(watcher, layers[module], call)
    return call(*args, **kwargs)


class _Copier(BaseTorchFunctionMode):
    """Under it, `copy.deepcopy` converts each tensor, even one of autograd's."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func is Tensor.__deepcopy__
        return self.convert(args[0].detach()) if is_copy else func(*args, **(kwargs or {}))


class Recording:
    """The calls of one run in the order in which they ended, and the model as it was before."""

    def __init__(self, model: nn.Module, layers: Container[str], max_bytes: float) -> None:
        self.calls: list[Call] = []
        self.rows: list[tuple[Any, ...]] = []  # as COLUMNS has them
        self.precision = torch.float32  # the coarsest type that its values had
        self.device: Any = "cpu"
        self.allows_tf32 = False
        self.buffer_types: dict[str, torch.dtype] = {}  # a 16-bit model may keep some wide
        self.steps: list[tuple[str, Any, list[object]]] = []  # layer, arguments, what it returned
        self._model, self._layers, self._max_bytes = model, layers, max_bytes
        self._bytes, self._depth, self._failure = 0, 0, ""
        self._copies = WeakIdKeyDictionary()
        self._carried: list[tuple[object, object]] = []  # such as a cache, each with its stand-in

    @contextmanager
    def running(self) -> Iterator[None]:
        with _watching_layers(layers_of(self._model), self._record), watching() as self._products:
            yield
        self._carried = []

    def whole(self) -> list[Call]:
        if self._bytes > self._max_bytes:
            raise InputError(
                f"the trace passed max_bytes={self._max_bytes:g}, so it has only its table and its "
                "overflows: narrow it with layers=, shorten the input, or raise max_bytes"
            )
        return self.calls

    def inputs(self) -> list[Call]:
        """The outermost calls' arguments, whichever layers were chosen."""
        steps = enumerate(self.steps)
        return [Call(layer, arguments_in(*given), i) for i, (layer, given, _) in steps if given]

    def replay(self, watcher: Watcher, convert: Callable[[Tensor, str], Tensor]) -> None:
        """Run the steps on a fresh copy of the model. `convert` gets each tensor and any name."""
        if self._failure:
            raise InputError(self._failure)
        weights = list(self._before.parameters())
        memory = _BYTES_A_WEIGHT * sum(x.numel() for x in weights)
        require_room("judging this model", memory, 0, "Trace one of its blocks")
        memo = {id(x): convert(x.detach().cpu(), "") for x in weights}
        memo |= {id(x): convert(x.clone(), name) for name, x in self._before.named_buffers()}
        # Any function mode also makes torch's fused transformer layers show their steps.
        with _Copier(lambda x: convert(x.clone(), "")), torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_SEED)
            layers = layers_of(copy.deepcopy(self._before, memo))
            modules = {name: module for module, name in layers.items()}
            with _watching_layers(layers, watcher):
                for layer, arguments, returned in self.steps:
                    args, kwargs = copy.deepcopy(arguments, memo)
                    output = modules[layer](*args, **kwargs)
                    memo.update(zip(map(id, returned), _objects(output), strict=False))

    def _record(self, layer: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            if not self._depth:
                self._begin_step(layer, args, kwargs)
            given = arguments_in(args, kwargs) if layer in self._layers else {}
            kept = {place: self._keep(x) for place, x in given.items()}
        self._depth += 1
        try:
            output = call(*args, **kwargs)
        finally:
            self._depth -= 1
        with _disable_current_modes():
            self._note_precision((made := tensors_in(output)).values())
            if layer in self._layers:
                self.rows.append((layer, *_described(list(made.values()), given.values())))
                kept |= {place: self._keep(x) for place, x in made.items()}
                self.calls.append(Call(layer, kept, len(self.steps)))
        for x in () if self._depth else _objects(output):
            self.steps[-1][2].append(stand_in := object())
            self._carried.append((x, stand_in))
        return output

    def _begin_step(self, layer: str, args: Any, kwargs: Any) -> None:
        """Before an outermost call. An object that the last one met is not copied again."""
        model, memo, arguments = self._model, {id(x): y for x, y in self._carried}, None
        try:
            with _Copier(self._keep):
                if not self.steps:
                    fits = sum(x.nbytes for x in model.parameters()) <= self._max_bytes / 2
                    keep = self._keep if fits else Tensor.detach
                    self._before = copy.deepcopy(
                        model, {id(x): keep(x) for x in model.parameters()}
                    )
                    if any(x.dtype in HALVES for x in model.parameters()):
                        self.buffer_types = {name: x.dtype for name, x in model.named_buffers()}
                arguments = copy.deepcopy((args, kwargs), memo)
        except Exception as error:  # only a replay needs them
            self._failure = f"the model or its arguments cannot be copied ({first_line(error)})"
        self.steps.append((layer, arguments, []))
        given = [x for x in _objects([*args, *kwargs.values()]) if not isinstance(x, Tensor)]
        self._carried = [(x, memo[id(x)]) for x in given if id(x) in memo]

    def _keep(self, x: Tensor) -> Tensor:
        """A copy on the CPU, which serves each call that meets the tensor unchanged."""
        kept = self._copies.get(x)
        if kept is None or kept.dtype != x.dtype or not torch.equal(kept, x.cpu()):
            self._bytes += x.nbytes
            if self._bytes > self._max_bytes:
                return _NOTHING
            kept = self._copies[x] = x.detach().to("cpu", copy=True)
        return kept

    def _note_precision(self, tensors: Iterable[Tensor]) -> None:
        backends: Any = torch.backends
        for x in tensors:
            if is_real(x.dtype):
                self.precision = coarsest(self.precision, x.dtype)
            if x.is_cuda:
                flags = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
                self.device, self.allows_tf32 = x.device, "tf32" in flags
        while self._products:  # that were emulated
            product = self._products.pop()
            self.device, used = product.device, product.formats
            self.allows_tf32 |= "tf32" in used
            self.precision = coarsest(self.precision, *(x for x in HALVES if name_of(x) in used))


def _described(made: list[Tensor], given: Iterable[Tensor]) -> tuple[Any, ...]:
    """A wide type's most negative number is a mask's stand-in for -inf, and has no magnitude."""
    sizes, nonfinite = [], 0
    for x in (x.detach() for x in made if x.is_floating_point() and x.numel()):
        values = x if is_real(x.dtype) else x.float()
        is_finite = values.isfinite()
        nonfinite += int((~is_finite).sum())
        is_mask = (values == torch.finfo(x.dtype).min) & _is_wide(x)
        sizes.append(float(values.abs().where(is_finite & ~is_mask, 0).max()))
    is_new = nonfinite > 0 and any(map(_overflowed, made)) and not any(map(_overflowed, given))
    first = (name_of(made[0].dtype), tuple(made[0].shape)) if made else (None, None)
    return *first, max(sizes, default=math.nan), nonfinite, is_new


def _overflowed(x: Tensor) -> bool:
    """A mask's -inf is no overflow. In a narrow type, two infinities may have left a NaN."""
    if not x.is_floating_point() or _is_wide(x):
        return bool(x.isposinf().any())
    is_mask = set((x := x.float()).unique().tolist()) == {0, -math.inf}
    return not (is_mask or x.isfinite().all())


def _is_wide(x: Tensor) -> bool:
    return torch.finfo(x.dtype).max > torch.finfo(torch.float16).max


def _objects(x: Any) -> list[Any]:
    """The parts of an output that a later call may be given."""
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, tuple | list) else [x]
    return [part for part in parts if not isinstance(part, int | float | str | None)]


def by_layer(calls: list[Call]) -> dict[str, list[Call]]:
    layers: dict[str, list[Call]] = {}
    for call in calls:
        layers.setdefault(call.layer, []).append(call)
    return layers
