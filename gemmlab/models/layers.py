"""Tell which layer of a model an operator belongs to, and whether an operand is its weight."""

import gc
import inspect
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gemmlab.errors import InputError

FORWARD, RECOMPUTED, BACKWARD = "forward", "recomputed", "backward"
_HEADS = ("lm_head", "head", "embed_out")


class LayerName(NamedTuple):
    """A model's class, and the path to a layer in it. Heads, embeddings and routers are spared."""

    model: str = ""
    path: str = ""
    is_spared: bool = False

    def __str__(self) -> str:
        return f"{self.model}.{self.path}".strip(".")

    def of_parameter(self, name: str) -> "LayerName":
        return self if name == "weight" else self._replace(path=f"{self.path}.{name}".lstrip("."))


class Weight(NamedTuple):
    layer: LayerName
    parameter: Tensor  # what the operand is a view or a copy of


class _Linear(threading.local):
    weight: Tensor | None = None  # while torch takes `linear` apart; it need not be a parameter


class LayerFinder:
    """Names layers by their place in `model`, or else in the largest model that holds them."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._names = WeakKeyDictionary({} if model is None else _names_in(model))
        self._owners = WeakIdKeyDictionary()
        # By a copy's storage: its parameter, and where it starts in that.
        self._copies: WeakKeyDictionary[Any, tuple[Tensor, int]] = WeakKeyDictionary()
        self._linear = _Linear()
        # A checkpoint may recompute a function outside the module that called it. For that, these
        # keep the modules whose weights lie in each storage, and the layers that compute theirs.
        self._holders = WeakIdKeyDictionary()
        self._computing: set[LayerName] = set()

    def running(self) -> LayerName:
        """The innermost module that is running."""
        return self._name_running(next(_running_modules(), None))

    def trainable(self) -> list[Tensor]:
        """The parameters that need gradients, in the models that have run so far."""
        found = (x for module in self._names for x in module.parameters(recurse=False))
        return [x for x in found if x.requires_grad and torch._C._has_storage(x)]

    def current_pass(self) -> str:
        if torch._C._current_autograd_node() is None:
            return FORWARD
        is_in_linear = self._linear.weight is not None and torch.is_grad_enabled()
        is_in_layer = is_in_linear or next(_running_modules(), None) is not None
        # Such as torch.utils.checkpoint, or DeepSpeed's.
        are_checkpoints = ("checkpoint" in x.f_globals.get("__name__", "") for x in _frames())
        return RECOMPUTED if is_in_layer or any(are_checkpoints) else BACKWARD

    def run_linear(self, weight: Tensor, linear: Callable[[], Tensor]) -> Tensor:
        self._linear.weight = weight
        try:
            return linear()
        finally:
            self._linear.weight = None

    def note_copy(self, source: Tensor, copy: Tensor) -> None:
        """Autocast, `.to` and indexing copy a parameter before they multiply by it."""
        if not (source.layout == copy.layout == torch.strided and copy.numel()):
            return
        base = self._origin(source if source._base is None else source._base)
        # `detach` leaves no trace of its source, and in inference mode a view need not either.
        if not isinstance(base, nn.Parameter) and (held := self._held(base)):
            base = held.parameter
        if isinstance(base, nn.Parameter):
            self._copies[copy.untyped_storage()] = base, self.offset(source)

    def offset(self, x: Tensor) -> int:
        """Where a part of a weight starts, which tells one expert from another."""
        return int(x.storage_offset()) + self._copies.get(x.untyped_storage(), (x, 0))[1]

    def weight(self, operand: Tensor, is_known: bool = False) -> Weight | None:
        """An operand is a weight if it lies in a parameter of the module that is running.

        With `is_known`, or inside `linear`, it is one wherever it lies.
        """
        given = self._linear.weight
        matrix = operand if given is None else given
        if matrix.dim() < 2 or not matrix.numel() or self.current_pass() == BACKWARD:
            return None
        if held := self._held(origin := self._origin(matrix)):
            return held
        if given is None and not is_known:
            return None
        running = self._name_running(module := next(_running_modules(), None))
        if isinstance(module, torch.jit.ScriptModule) and not list(module.parameters()):
            raise InputError(
                "a frozen TorchScript module has lost the names of its layers, which a recipe "
                "needs: run the module as it was before torch.jit.freeze"
            )
        if isinstance(origin, nn.Parameter) and origin not in self._owners:
            self._owners[origin] = _owner(origin)
        if owner := self._owners.get(origin):
            return Weight(owner, origin)
        if module is None and self.current_pass() == RECOMPUTED:
            return Weight(self._recomputing_layer(), origin)
        self._computing.add(running)
        return Weight(running, origin)

    def _held(self, x: Tensor) -> Weight | None:
        """The parameter that x lies in, among those of the module that is running."""
        running = self._name_running(module := next(_running_modules(), None))
        storage = x.untyped_storage() if torch._C._has_storage(x) else x
        owners: Iterable[nn.Module] = [] if module is None else module.modules()
        if module is None and self.current_pass() == RECOMPUTED:
            owners = list(self._holders.get(storage, ()))
        for owner in owners:
            for name, own in owner._parameters.items():
                if own is not None and _lies_in(x, parameter := torch.func.debug_unwrap(own)):
                    self._holders.setdefault(storage, WeakSet()).add(owner)
                    return Weight(self._names.get(owner, running).of_parameter(name), parameter)
        return None

    def _recomputing_layer(self) -> LayerName:
        """Whose weight a checkpoint's function has computed, by the modules among its variables."""
        near = (x for frame in _frames() for x in frame.f_locals.values())
        names = (self._names.get(x) for x in near if issubclass(type(x), nn.Module))
        known = {name for name in names if name and name in self._computing} or self._computing
        if len(known) > 1:
            raise InputError(
                "a checkpoint recomputes a weight, and it is not clear for which layer: "
                "checkpoint the module, or one of its methods"
            )
        return next(iter(known), LayerName())

    def _origin(self, x: Tensor) -> Tensor:
        return self._copies.get(x.untyped_storage(), (x, 0))[0] if torch._C._has_storage(x) else x

    def _name_running(self, innermost: nn.Module | None) -> LayerName:
        if innermost is None:
            return LayerName()
        if innermost not in self._names:
            outermost, *inner = reversed(list(_running_modules()))
            if outermost not in self._names:
                model = _largest_model(lambda x: outermost in x.modules()) or outermost
                self._names.update(_names_in(model))
            for caller, module in zip([outermost, *inner], inner, strict=False):
                if module not in self._names:  # its caller does not hold it
                    self._names.update(_names_in(module, self._names[caller]))
        return self._names[innermost]


def _owner(weight: Tensor) -> LayerName | None:
    """The layer of a parameter that is used outside its module. Of tied ones, the last."""
    model = _largest_model(lambda x: any(weight is own for own in x.parameters()))
    for module, layer in reversed(({} if model is None else _names_in(model)).items()):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter is weight:
                return layer.of_parameter(name)
    return None


def _lies_in(x: Tensor, parameter: Tensor) -> bool:
    if not (torch._C._has_storage(x) and torch._C._has_storage(parameter)):  # a sparse one has none
        return x is parameter
    return 0 <= x.data_ptr() - parameter.data_ptr() < parameter.nbytes


def _frames() -> Iterator[FrameType]:
    """The callers, innermost first, as far as the start of a backward pass."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_code.co_name != "_engine_run_backward":
        yield frame


def _running_modules() -> Iterator[nn.Module]:
    """Unlike hooks, Python's stack shows a module's other methods too, such as `predict`."""
    for frame in _frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            yield owner


def _largest_model(holds: Callable[[nn.Module], bool]) -> nn.Module | None:
    """A module does not know its model, so that is sought among the callers' variables.

    Failing that, the collector gives every object, which is slow. A wrapper that adds no parameter
    does not count.
    """
    frames = (
        x for x, _ in traceback.walk_stack(inspect.currentframe()) if x.f_globals is not globals()
    )
    callers = [x for x in frames if not isinstance(x.f_locals.get("self"), nn.Module)]
    near = [value for x in callers for value in (*x.f_locals.values(), *x.f_globals.values())]
    for _ in range(2):  # and what those hold, as in pipeline.model
        near += gc.get_referents(*{id(x): x for x in near if _may_hold_a_model(x)}.values())
    for objects in (lambda: near, gc.get_objects):
        modules = (x for x in objects() if issubclass(type(x), nn.Module) and "_modules" in vars(x))
        if models := list(filter(holds, dict.fromkeys(modules))):
            return max(models, key=_size)
    return None


def _may_hold_a_model(x: object) -> bool:
    """A data set would take long to search, and a function leads to all of its globals."""
    is_data = issubclass(type(x), list | tuple | dict | set) and len(x) > 256  # type: ignore[arg-type]
    return not (is_data or callable(x))


def _size(model: nn.Module) -> tuple[int, int]:
    return len(list(model.named_parameters(remove_duplicate=False))), -len(list(model.modules()))


def _names_in(model: nn.Module, caller: LayerName | None = None) -> dict[nn.Module, LayerName]:
    modules = dict(model.named_modules())
    language_models = (x for x in modules.values() if hasattr(type(x), "get_output_embeddings"))
    heads = [x.get_output_embeddings() for x in language_models]
    tables = {id(x.weight) for x in modules.values() if _is_embedding(x)}
    title = _class_name(model) if caller is None else f"{caller}.{_class_name(model)}"
    names = {}
    for path, module in modules.items():
        parent, _, own = path.rpartition(".")
        is_tied = any(id(x) in tables for x in module.parameters(recurse=False))
        is_router = own in ("gate", "router") and hasattr(modules[parent], "experts")
        is_router = is_router or _class_name(module).endswith("Router")
        is_spared = own in _HEADS or module in heads or is_tied or is_router
        names[module] = LayerName(title, path, is_spared)
    return names


def _class_name(module: nn.Module) -> str:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return str(module.original_name) if is_scripted else type(module).__name__


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or getattr(module, "original_name", "") == "Embedding"
