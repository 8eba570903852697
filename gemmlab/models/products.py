"""Run gemmlab's operators for one of torch's, under a block's settings, and keep its record."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemmlab.backends.emulated import execute
from gemmlab.devices.device import Device
from gemmlab.errors import GemmlabError, InputError
from gemmlab.evidence import Plan
from gemmlab.formats.records import TF32, get_format, storage_format
from gemmlab.formats.tensors import torch_dtype
from gemmlab.kinds.problem import Problem
from gemmlab.kinds.product import MatrixProduct
from gemmlab.models.layer_recipes import LayerRecipes
from gemmlab.models.layers import BACKWARD, RECOMPUTED, LayerFinder, Weight
from gemmlab.models.steps import Node, Nodes, Step
from gemmlab.ops.convolution import conv2d, conv_transpose2d
from gemmlab.ops.gemm import matmul
from gemmlab.ops.operands import read_operand
from gemmlab.ops.options import ScheduleLike, read_schedule
from gemmlab.ops.recipes import linear_under, quantised, quantised_weight
from gemmlab.ops.result import Result, problem_of, solve, tell_watchers
from gemmlab.ops.scaled import scaled_mm
from gemmlab.program.executor import ProductProgram
from gemmlab.program.schedule import Schedule
from gemmlab.quant.recipes import FORWARD, NONE, WEIGHT_GRADIENT, Cast, Casts
from gemmlab.quant.scale_rules import TORCHAO

ScheduleChoice = Callable[[int, int, int], ScheduleLike]
Operator = Callable[..., Result]

_FEW_ROWS = 32
_CONVOLUTIONS = (conv2d, conv_transpose2d)
_MEASURES = ("normwise", "componentwise_max", "bias", "ulp_max", "nonfinite_mismatches")
LOG_COLUMNS = [
    "layer", "pass", "operator", "format", "batch", "m", "k", "n", *_MEASURES, "evidence", "recipe",
    "product", "casts",
]  # fmt: skip


class Planned(NamedTuple):
    """A product's program, for other matrices of its shapes and types. It holds none of its own."""

    program: ProductProgram
    plan: Plan

    @classmethod
    def of(cls, problem: MatrixProduct, plan: Plan, device: Device) -> "Planned":
        emptied = problem.with_matrices(np.empty((0, 0)), np.empty((0, 0)))
        return cls(replace(problem.plan(device), problem=emptied), plan)

    def values(self, device: Device, a: Tensor, b: Tensor) -> Tensor:
        problem = self.program.problem
        left = read_operand(a, "a", problem.a.format, as_stored=True)
        right = read_operand(b, "b", problem.b.format, as_stored=True)
        problem = problem.with_matrices(left.values, right.values)
        tell_watchers(device, self.plan)
        return execute(problem, replace(self.program, problem=problem), device).values


@dataclass
class EmulationState:
    """What an `emulate` block was asked for, and what has run in it so far."""

    device: Device
    recipes: LayerRecipes | None = None
    schedule: Schedule | ScheduleChoice | None = None
    attention_block: int | None = None
    keeps_log: bool = False
    layers: LayerFinder = field(default_factory=LayerFinder)

    products: int = 0
    backward_products: int = 0
    cast_gradients: int = 0  # those of them that a recipe reached
    log: list[list[Any]] = field(default_factory=list)
    missed: Counter[tuple[str, str]] = field(default_factory=Counter)  # by operator and reason
    attention_blocks: set[int] = field(default_factory=set)
    has_plain_attention: bool = False
    first_overflow: str | None = None
    nodes: Nodes = field(default_factory=Nodes)
    planned: dict[Hashable, Planned] = field(default_factory=dict)


class ProductRunner:
    """Serves one call of the torch operator `name`. Its products count once `finish` is called.

    `must_fail` says that an error is the user's to see, and torch's kernel may not stand in.
    `factors` are that operator's two, and `product` says which of a layer's three it computes.
    """

    def __init__(self, state: EmulationState, name: str) -> None:
        self.state, self.name, self.must_fail = state, name, False
        self._weight: Weight | None = None
        self.factors: list[Tensor] = []
        self.product, self._pass = "", state.layers.current_pass()
        self._node = state.nodes.running() if self._pass == BACKWARD else Node()
        self._casts: Casts | None = None
        self._given: dict[str, Casts | None] = {}
        self._steps: list[Step] = []
        self._products, self._calls = 0, 0
        self._rows: list[list[Any]] = []

    def __call__(self, operator: Operator, *operands: Any, **options: Any) -> Tensor:
        """The operator's values, under the recipe of any layer whose weight is an operand."""
        is_weight_first = self._find_layer(operator, operands)
        if self._weight and self._has_steps and not (self._casts and self._casts.quantises):
            x, w = operands[-2:][:: -1 if is_weight_first else 1]  # only its gradients need steps
            for pair in zip(x, w, strict=True) if w.dim() == 3 and w.stride(0) else [(x, w)]:
                self._step(*pair)
        if self._casts is None:
            return self._library_product(operator, operands, options)
        with self._insisting(
            f"the layer {self._node.layer!r}, under the recipe {self._node.recipe}"
        ):
            if not self._casts.quantises:
                return self._cast(self._casts, operator, operands, options)
            *c, a, b = operands
            if not is_weight_first:
                return self._quantised(a, b, *c, **options)
            if b.dim() == 1:
                return self._quantised(b, a.mT, *c, **options)
            c = [torch.atleast_2d(x).mT for x in c]  # a @ b is the transpose of bᵀ @ aᵀ
            return self._quantised(b.mT, a.mT, *c, **options).mT.contiguous()

    def solve(self, problem: Problem) -> Result:
        """The operator has accepted its arguments, so an InputError, as of a limit, is final."""
        try:
            result = solve(problem, self._device)
            if self.state.keeps_log:  # now, before an operand is overwritten
                errors = result.errors()
                measures = (errors[key] for key in _MEASURES)
                size = problem.formats[0].name, *problem.gemms()[0]
                recipe = str(self._node.recipe if self._casts else NONE)
                casts = recipe, self.product, str(self._casts or NONE)
                self._rows.append([*size, *measures, result.evidence, *casts])
        except InputError:
            self.must_fail = True
            raise
        self._products += 1
        return result

    def finish(self) -> None:
        """Count the products, whose values are sure to be used."""
        state, node, recipes = self.state, self._node, self.state.recipes
        state.products += self._products
        if self._pass == BACKWARD:
            state.backward_products += self._products
            state.cast_gradients += self._products * any(self._given.values())
        if not (state.keeps_log or recipes):
            return
        if recipes and node.layer is not None:
            recipe = str(node.recipe or NONE)
            recipes.given.update({(node.layer, recipe, key): x for key, x in self._given.items()})
            recipes.calls[node.layer, recipe] += 0 if self._pass == BACKWARD else self._calls
        if self._pass != BACKWARD:
            # An autograd Function's forward pass turns off both modes, as inference does.
            is_in_function = not (
                torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
            )
            has_node = torch.is_grad_enabled() or is_in_function
            node = node._replace(steps=tuple(self._steps)) if has_node else Node()
            node = node._replace(module=state.layers.running()) if state.keeps_log else node
            state.nodes.add(node, self.name, self.factors, self._pass == RECOMPUTED)
        state.log += [[str(node.module), self._pass, self.name, *row] for row in self._rows]

    def finish_without_emulation(self, reason: str, tensors: Sequence[Tensor]) -> None:
        """torch's own kernel ran, so any layer was left alone."""
        self.state.missed[self.name, reason.partition(". Choose from")[0]] += 1
        if self.state.recipes:
            dense = (x for x in tensors if x.layout == torch.strided and not x.is_nested)
            for layer in {x.layer.path for x in map(self.state.layers.weight, dense) if x}:
                self.state.recipes.calls[layer, NONE] += 1

    def _find_layer(self, operator: Operator, operands: Sequence[Any]) -> bool:
        """Note the layer, the product and its casts. Say whether the weight is the first factor.

        In a backward pass, the factor that is not the output's gradient has the weight's part.
        """
        recipes, find = self.state.recipes, self.state.layers.weight
        if recipes is None or operator is scaled_mm:
            return False
        convolves, is_weight_first = operator in _CONVOLUTIONS, False
        self._calls += 1
        if self._pass != BACKWARD:
            second = find(operands[1], is_known=True) if convolves else find(operands[-1])
            self._weight = second or (None if convolves else find(operands[-2]))
            if self._weight:
                layer, is_weight_first, self.product = self._weight.layer, not second, FORWARD
                recipe = recipes.choose(layer, convolves)
                self._node = Node(layer=layer.path, recipe=recipe, is_weight_first=is_weight_first)
        elif self._node.layer is not None and not convolves:
            self.product, is_weight_first = self.state.nodes.gradient(self._node, self.factors)
            recipe = self._node.recipe
            if not self.product and recipe and (recipe.input_gradient or recipe.weight_gradient):
                self.must_fail = True
                raise InputError(
                    f"the recipe {recipe} cannot tell the two gradients of {self._node.layer!r} "
                    "apart, as in an autograd Function of your own, or under torch.vmap over one "
                    "sample: leave that out, or use backward=false"
                )
        if self.product:
            self._casts = getattr(self._node.recipe, self.product, None)
            self._given[self.product] = self._casts
        return is_weight_first

    @property
    def _device(self) -> Device:
        recipes, is_quantised = self.state.recipes, self._casts and self._casts.quantises
        return recipes.chip if recipes and is_quantised else self.state.device

    def _values(self, operator: Operator, *operands: Any, **options: Any) -> Tensor:
        call = _recurring_call(operator, operands, options)
        if planned := self.state.planned.get(call):
            self._products += 1
            return planned.values(self._device, *operands)
        problem: Any = problem_of(operator)(*operands, device=self._device, **options)
        if not callable(schedule := self.state.schedule):
            problem = replace(problem, schedule=schedule) if schedule else problem
            result = self.solve(problem)
            if call and not self.state.keeps_log:
                self.state.planned[call] = Planned.of(problem, result.plan, self._device)
            return result.values
        sizes = problem.gemms()[0][1:]
        with self._insisting(f"the schedule for (m, k, n) = {sizes}"):
            chosen = schedule(*sizes)
            problem = replace(problem, schedule=None if chosen is None else read_schedule(chosen))
            return self.solve(problem).values

    def _library_product(self, operator: Operator, operands: Sequence[Any], options: Any) -> Tensor:
        if operator is not scaled_mm:
            options = _torch_flags(self.state.device, operator, operands, options) | options
        return self._values(operator, *operands, **options)

    def _cast(
        self, casts: Casts, operator: Operator, operands: Sequence[Any], options: Any
    ) -> Tensor:
        """The product that autocast would make. Its rounded output returns to the layer's type."""
        fmt = get_format(casts.weight.format)
        cast = [x if x is None else x.to(torch_dtype(storage_format(fmt))) for x in operands]
        values = self._library_product(operator, cast, options | {"dtype": fmt})
        return values.to(options.get("out_dtype") or operands[1].dtype)

    def _quantised(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        alpha: float = 1,
        beta: float = 1,
        activation: str | None = None,
    ) -> Tensor:
        """x @ b for a weight b. A bias is fused, and any other epilogue follows in float32."""
        output = out_dtype or x.dtype
        is_bias = c is None or (c.shape == b.shape[-1:] and beta == 1)
        if is_bias and alpha == 1 and not activation:
            assert self._casts
            if self._casts.weight.option("quantizer") == TORCHAO:
                # Its row-wise kernel writes bfloat16, and its layer adds the bias afterwards.
                written = torch.bfloat16 if self._casts.name == "row" else output
                y = self._linear(x, b, out_dtype=written).to(output)
                return y if c is None else y + c.cpu().to(output)
            return self._linear(x, b, bias=c, out_dtype=output)
        y = alpha * self._linear(x, b, out_dtype=torch.float32)
        if c is not None and beta:
            y = y + beta * c.cpu().float()
        if activation == "gelu":
            y = torch.nn.functional.gelu(y, approximate="tanh")
        return (y.relu() if activation == "relu" else y).to(output)

    def _linear(self, x: Tensor, b: Tensor, **options: Any) -> Tensor:
        recipes, casts = self.state.recipes, self._casts
        assert recipes and casts
        if b.dim() == 3 and (b.stride(0) or self.product == WEIGHT_GRADIENT):  # a stack of experts
            return torch.stack([self._linear(*pair, **options) for pair in zip(x, b, strict=True)])
        w, rows = (b[0] if b.dim() == 3 else b).T, torch.atleast_2d(x).flatten(0, -2).contiguous()
        step = self._step(rows, w) if self._has_steps else None

        def of_step(cast: Cast, side: int, operand: Tensor) -> dict[str, Any]:
            return step.arguments(cast, self.product, side, operand) if step else {}

        if self._weight and not casts.weight.changes_by_step:
            codes = recipes.codes(self._weight, casts, w)
        else:
            fmt, own = get_format(w.dtype), of_step(casts.weight, 1, w)
            codes = quantised_weight(casts, w.contiguous(), recipes.chip, fmt, **own)
        cast = casts.activations
        first = quantised(cast, rows, recipes.chip, **of_step(cast, 0, rows)) if cast else rows
        y = self._values(linear_under, casts, first, codes, **options)
        return y.reshape(*x.shape[:-1], len(w))

    @property
    def _has_steps(self) -> bool:
        return bool(self._node.recipe and self._node.recipe.changes_by_step)

    def _step(self, x: Tensor, w: Tensor) -> Step:
        """The next matrix's. A backward pass takes those of its forward product, in turn."""
        state, steps = self.state, self._node.steps
        if state.recipes and self._weight:
            step = state.recipes.step(state.layers, self._weight, w, x, self._pass == RECOMPUTED)
        else:
            step = steps[len(self._steps) % len(steps)]
        self._steps.append(step)
        return step

    @contextmanager
    def _insisting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except GemmlabError as error:
            self.must_fail = True
            raise type(error)(f"{subject}: {error}") from None


def _recurring_call(operator: Operator, operands: Sequence[Any], options: Any) -> Hashable:
    """All that decides the plan of a few rows times a matrix; None for any other call.

    Generating text repeats such products, and planning one takes longer than running it.
    """
    if operator is not matmul or getattr(options.get("dtype"), "is_custom", False):
        return None  # a Planned reads its operands in the unit's format
    a, b = operands
    is_few_rows = a.dim() == b.dim() == 2 and a.shape[0] <= _FEW_ROWS
    return (a.shape, a.dtype, b.shape, b.dtype, *options.items()) if is_few_rows else None


def _torch_flags(
    device: Device, operator: Operator, operands: Sequence[Any], options: dict[str, Any]
) -> dict[str, Any]:
    """The options that torch's settings amount to on this device."""
    backends: Any = torch.backends
    library, types = device.profile.library, {x.dtype for x in operands if x is not None}
    convolves = operator in _CONVOLUTIONS
    setting = backends.cudnn.conv if convolves else backends.cuda.matmul
    flags: dict[str, Any] = {}
    if types == {torch.float32} and TF32.name in device.formats:
        flags["dtype"] = TF32 if setting.fp32_precision == "tf32" else None
    if operands[1].dtype == torch.float16:
        is_asked = not convolves and backends.cuda.matmul.allow_fp16_accumulation
        gives_float16 = options.get("out_dtype") in (None, torch.float16)
        if is_asked and library.float16_accumulation and gives_float16:
            flags["accumulate"] = "float16"
        is_backward = torch._C._current_graph_task_id() != -1
        for mode in library.modes:
            if is_backward and mode.in_torch_backward and "float16" in mode.formats:
                flags["mode"] = mode.name
    return flags
