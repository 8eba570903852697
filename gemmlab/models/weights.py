"""Tell whether an operand of a product is a layer's weight, and whose."""

import inspect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_HEADS = ("lm_head", "head", "embed_out")


class Place(NamedTuple):
    """A module's or a layer's name in its model. Heads, embeddings and routers are spared."""

    name: str
    is_spared: bool


class Weight(NamedTuple):
    place: Place
    parameter: Tensor  # what the operand is a view or a copy of


class Weights(TorchFunctionMode):
    """An operand is a weight if it lies in a parameter of the module that is running.

    As a function mode it also sees `linear`, whose weight need not be a parameter.
    """

    def __init__(self) -> None:
        super().__init__()
        self._places: WeakKeyDictionary[nn.Module, Place] = WeakKeyDictionary()
        self._copied_from: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        self._thread = threading.local()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.linear:
            return func(*args, **kwargs)
        self._thread.linear_weight = args[1] if len(args) > 1 else kwargs.get("weight")
        try:
            return func(*args, **kwargs)
        finally:
            self._thread.linear_weight = None

    def note_copy(self, source: Tensor, copy: Tensor) -> None:
        """Autocast, `.to` and indexing copy a parameter before they multiply by it."""
        if source.layout == copy.layout == torch.strided:
            base = self._origin(source if source._base is None else source._base)
            if isinstance(base, nn.Parameter) and copy.numel():
                self._copied_from[copy.untyped_storage()] = base

    def find(self, operand: Tensor, is_second: bool) -> Weight | None:
        if operand.dim() < 2 or not operand.numel():
            return None
        given = getattr(self._thread, "linear_weight", None)
        if given is not None and not is_second:
            return None
        origin = self._origin(operand if given is None else given)
        if not (running := list(_running_modules())):
            return None if given is None else Weight(Place("", False), origin)
        for module in reversed(running):
            if module not in self._places:
                self._places.update(_places_in(module))

        for path, parameter in running[0].named_parameters():
            if 0 <= origin.data_ptr() - parameter.data_ptr() < parameter.nbytes:
                owner, _, own_name = path.rpartition(".")
                name, is_spared = self._places.get(running[0].get_submodule(owner), (owner, False))
                name = name if own_name == "weight" else f"{name}.{own_name}".lstrip(".")
                return Weight(Place(name, is_spared), parameter)
        return None if given is None else Weight(self._places[running[0]], origin)

    def _origin(self, x: Tensor) -> Tensor:
        return self._copied_from.get(x.untyped_storage(), x)


def _running_modules() -> Iterator[nn.Module]:
    """Innermost first, as far as the start of a backward pass.

    Python's stack also shows a module whose `forward` was called directly, which hooks miss.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_name in ("forward", "_call_impl") and isinstance(
            module := frame.f_locals.get("self"), nn.Module
        ):
            yield module
        frame = frame.f_back


def _places_in(model: nn.Module) -> dict[nn.Module, Place]:
    modules = dict(model.named_modules())
    heads = [m.get_output_embeddings() for m in modules.values() if _is_language_model(m)]
    tables = {id(m.weight) for m in modules.values() if isinstance(m, nn.Embedding)}
    places = {}
    for name, module in modules.items():
        parent, _, own = name.rpartition(".")
        is_tied = any(id(p) in tables for p in module.parameters(recurse=False))
        is_router = own in ("gate", "router") and hasattr(modules[parent], "experts")
        is_router = is_router or type(module).__name__.endswith("Router")
        places[module] = Place(name, own in _HEADS or module in heads or is_tied or is_router)
    return places


def _is_language_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")
