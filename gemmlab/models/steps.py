"""What training carries from a layer's forward product to its gradients, and from step to step."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gemmlab.models.layers import LayerName
from gemmlab.quant.recipes import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Cast, Recipe

_OPERANDS = {
    FORWARD: ("input", "weight"),
    INPUT_GRADIENT: ("gradient", "weight"),
    WEIGHT_GRADIENT: ("gradient", "input"),
}
_STEPS_KEPT = 1024  # of each layer, for a recomputation to find
_NODES_KEPT = 1 << 17  # whose backward pass has not run
_TRANSFORMS = 3  # of torch.func, one inside another
_KEEP_COLUMN_ORDER = ("mm", "addmm", "_grouped_mm")


class History:
    """One weight matrix's steps, and the recent amax of its input, itself and its gradient.

    `label` is a part of each seed, and so is `first_weight`, a digest of the weight it began with.
    """

    def __init__(self, label: str, first_weight: int) -> None:
        self.label, self.first_weight = f"{label} {first_weight}", first_weight
        self.has_gradients = False
        self._steps: deque[Step] = deque(maxlen=_STEPS_KEPT)
        self._noted: dict[str, deque[float]] = {}
        self._in_force: dict[str, float] = {}

    def step(self, digest: int, is_recomputed: bool) -> "Step":
        """A new step, or the one that checkpointing repeats. `digest` is that of the input.

        Among steps with this input, that one is next to the node of autograd that asks: before it,
        or after it if the step ran without a graph, as in a reentrant checkpoint.
        """
        if is_recomputed and self._steps:
            node = torch._C._current_autograd_node()._sequence_nr()

            def distance(step: Step) -> tuple[Any, ...]:
                gap = node - step.node if step.has_graph else step.node - node
                return step.digest != digest, gap < 0, abs(gap), -step.number

            return min(self._steps, key=distance)
        number = self._steps[-1].number + 1 if self._steps else 0
        self._steps.append(Step(self, number, digest, _last_node(), torch.is_grad_enabled()))
        return self._steps[-1]

    def advance(self, operand: str, x: Tensor, length: int) -> float:
        """The amax in force, which is 0 at first, and then note x's own for the next step."""
        before = self._in_force.get(operand, 0.0)
        noted = self._noted.setdefault(operand, deque(maxlen=length))
        if x.numel() and (amax := x.abs().nan_to_num(0, torch.inf).max().item()):
            noted.append(amax)
            self._in_force[operand] = max(noted) if max(noted) < torch.inf else before
        return before


@dataclass(slots=True)
class Step:
    """One call of a layer, with its backward pass."""

    history: History
    number: int
    digest: int
    node: int
    has_graph: bool
    delayed: dict[str, float] = field(default_factory=dict)

    def arguments(self, cast: Cast, product: str, side: int, x: Tensor) -> dict[str, Any]:
        """For `quantised`. However often an operand is cast, its history advances once."""
        operand = _OPERANDS[product][side]
        if (length := cast.option("history")) and operand not in self.delayed:
            self.delayed[operand] = self.history.advance(operand, x, length)
        place = f"{self.history.label} {self.number} {product} {operand}"
        seed = xxhash.xxh3_64_intdigest(place.encode())
        return {"seed": seed, "delayed_amax": self.delayed.get(operand, 0.0)}


class Node(NamedTuple):
    """What made one node of autograd's graph: a module and, if it had a weight, that layer."""

    module: LayerName = LayerName()
    layer: str | None = None
    recipe: Recipe | None = None
    steps: tuple[Step, ...] = ()  # one for each expert
    is_weight_first: bool = False
    is_by_columns: tuple[bool, ...] = ()


class Nodes:
    """Tells which of a layer's gradients a product of the backward pass computes."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._spent: list[int] = []
        self._unsure: list[int] = []  # no backward pass may come for these: the next one ends them
        self._transposed: tuple[Any, ...] = ()

    def add(self, node: Node, name: str, factors: list[Tensor], is_recomputed: bool) -> None:
        """For the operator that has just run. Those whose backward pass is over are forgotten."""
        while self._spent and not is_recomputed:
            self._nodes.pop(self._spent.pop(), None)
        if (number := _last_node()) in self._nodes:  # this operator made no node
            return
        if len(self._nodes) >= _NODES_KEPT:
            self._nodes = dict(list(self._nodes.items())[_NODES_KEPT // 2 :])
            del self._unsure[: -_NODES_KEPT // 2]
        is_by_columns = tuple(
            name in _KEEP_COLUMN_ORDER and x.stride()[-2:] == (1, x.shape[-2]) for x in factors
        )
        self._nodes[number] = node._replace(is_by_columns=is_by_columns)
        # torch.func hides which tensors need gradients, and shows only by turning these hooks off.
        is_plain = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        for earlier in () if is_plain else range(number - _TRANSFORMS, number):
            self._nodes.setdefault(earlier, self._nodes[number])  # each makes a node of its own
        needs_none = is_plain and factors and not any(x.requires_grad for x in factors)
        if is_recomputed or needs_none or not torch.is_grad_enabled():
            self._unsure.append(number)

    def running(self) -> Node:
        number = torch._C._current_autograd_node()._sequence_nr()
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        self._spent += [*self._unsure, *([number] if is_last and number in self._nodes else [])]
        self._unsure.clear()
        node = self._nodes.get(number, Node())
        for step in node.steps:
            step.history.has_gradients = True
        return node

    def note_transpose(self, x: Tensor) -> None:
        self._transposed = _place(x)

    def gradient(self, node: Node, factors: list[Tensor]) -> tuple[str, bool]:
        """Which product this is, if any, and whether the output's gradient G is its second factor.

        For A @ B, torch computes G @ Bᵀ and Aᵀ @ G; or B @ Gᵀ and Gᵀ @ A, for a factor that lies
        by columns. So the place of the factor that it has just transposed tells whose it is.
        """
        places = [_place(x) for x in factors]
        is_users_own = isinstance(torch._C._current_autograd_node(), BackwardCFunction)
        if is_users_own or self._transposed not in places:
            return "", False
        is_of_first = places[1] == self._transposed
        product = WEIGHT_GRADIENT if is_of_first == node.is_weight_first else INPUT_GRADIENT
        return product, is_of_first == node.is_by_columns[not is_of_first]


def _last_node() -> int:
    """Autograd numbers an operator's backward node just before the operator runs."""
    return torch.autograd._get_sequence_nr() - 1


def _place(x: Tensor) -> tuple[Any, ...]:
    return (x.data_ptr(), x.shape, x.stride()) if torch._C._has_storage(x) else (id(x),)
