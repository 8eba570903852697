"""What the kinds of problem share that are one matrix product, or a batch of them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gemmlab.activations import activate
from gemmlab.batches import product_shape
from gemmlab.devices.device import Device
from gemmlab.exact.matmul import exact_gemm, magnitude_gemm
from gemmlab.formats.records import Format
from gemmlab.formats.rounding import round_array
from gemmlab.formats.tensors import holds_words, widened, without_repeats
from gemmlab.kinds.lowering import Graph
from gemmlab.kinds.problem import Operand, Problem, Terms
from gemmlab.program.epilogue import Epilogue
from gemmlab.program.executor import Arrays, ProductProgram
from gemmlab.program.schedule import Positions
from gemmlab.units.unit import BlockScales


class Window(NamedTuple):
    """Which rows and columns of the whole problem's output a problem computes."""

    whole: "MatrixProduct"
    shape: tuple[int, int]  # the rows and columns of the whole output
    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, kw_only=True)
class MatrixProduct(Problem):
    """The epilogue of left @ right, reshaped to `shape`.

    `a`, `b` and `c` are the operands in the caller's shapes, which a live device needs. `left`
    (..., M, K), `right` (..., K, N) and the epilogue's addend are views of them. `part_of` is None
    for a whole problem.
    """

    a: Operand
    b: Operand
    c: Operand | None = None
    left: np.ndarray
    right: np.ndarray
    accumulator: Format
    epilogue: Epilogue
    part_of: Window | None = None

    @property
    def output(self) -> Format:
        return self.epilogue.output

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.a.format, self.b.format

    @property
    def has_custom_format(self) -> bool:
        return bool(self.a.custom_format or self.b.custom_format)

    @property
    def format_names(self) -> str:
        if not self.has_custom_format:
            return super().format_names
        own = " times ".join(dict.fromkeys(str(x.custom_format) for x in (self.a, self.b)))
        return f"{own}, which the {self.a.format} unit holds exactly"

    @property
    def length(self) -> int:
        return self.left.shape[-1]

    @property
    def was_rounded(self) -> bool:
        """Whether an earlier kernel of the same call rounded an operand."""
        return False

    @property
    def block_scales(self) -> BlockScales | None:
        """The scales that vary along K."""
        return None

    @cached_property
    def largest(self) -> tuple[float, ...]:
        """The largest magnitude in each of the whole problem's two matrices."""
        if self.part_of:
            return self.part_of.whole.largest
        return tuple(
            float(np.abs(without_repeats(x)).max(initial=0)) for x in (self.left, self.right)
        )

    def gemms(self) -> list[tuple[int, int, int, int]]:
        *batch, rows, columns = product_shape(self.left, self.right)
        return [(math.prod(batch), rows, self.length, columns)]

    def in_floats(self) -> Self:
        if not (holds_words(self.left) or holds_words(self.right)):
            return self
        return self.with_values(*(widened(x.values, x.format) for x in (self.a, self.b)))

    def with_values(self, first: np.ndarray, second: np.ndarray) -> Self:
        """For operands that were read as stored: the same numbers, in other arrays."""
        a, b = replace(self.a, values=first), replace(self.b, values=second)
        right = b.values.T if self.operator == "linear" else b.values
        left, right = a.values.reshape(self.left.shape), right.reshape(self.right.shape)
        return replace(self, a=a, b=b, left=left, right=right)

    def in_formats(self, own: Callable[[Format], Format]) -> Self:
        """The codes are rounded and clipped, unless a power of two can move to their scales."""
        problem = self
        for side, (name, view) in enumerate([("a", "left"), ("b", "right")]):
            operand = getattr(self, name)
            if (fmt := own(operand.format)) == operand.format:
                continue
            problem, factor = problem._make_room_for(side, fmt)
            lowered = round_array(getattr(self, view) * factor, fmt, overflow="saturate")
            changes: dict[str, Any] = {name: operand.converted(fmt, factor), view: lowered}
            problem = replace(problem, **changes)
        return problem.with_epilogue(output=own(self.output))

    def _make_room_for(self, side: int, fmt: Format) -> tuple[Self, np.float32]:
        """A factor for one operand's codes in `fmt`, and the problem that makes up for it."""
        return self, np.float32(1)

    def with_epilogue(self, **changes: Any) -> Self:
        return replace(self, epilogue=replace(self.epilogue, **changes))

    def with_addend(self, c: Operand, view: np.ndarray, beta: float = 1.0) -> Self:
        return replace(self, c=c, epilogue=replace(self.epilogue, addend=view, beta=beta))

    def describe_operands(self) -> dict[str, Any]:
        named = {"a": self.a, "b": self.b, "c": self.c}
        return {name: operand.describe() for name, operand in named.items() if operand}

    # What it means.

    def terms(self) -> Terms:
        return Terms(self.left, self.right, self.epilogue.alpha, self.epilogue.addends)

    @property
    def activation(self) -> str | None:
        return self.epilogue.activation

    @property
    def is_exact(self) -> bool:
        return not self.epilogue.activation

    def reference(self, minus: np.ndarray | None = None) -> np.ndarray:
        def of_part(part: MatrixProduct, index: Any) -> Arrays:
            left, right, alpha, addends = part.terms()
            if minus is not None:
                addends.append((-1.0, minus[index].reshape(product_shape(left, right))))
            exact = exact_gemm(left, right, alpha, addends)
            return {"exact": activate(exact, part.epilogue.activation, part.epilogue.reserve)}

        return self.in_floats().assemble(of_part)["exact"]

    @np.errstate(all="ignore")
    def magnitude(self) -> np.ndarray:
        def of_part(part: MatrixProduct, _: Any) -> Arrays:
            left, right, alpha, addends = part.terms()
            total = magnitude_gemm(left, right)
            if alpha != 1:
                total *= abs(alpha)
            for weight, addend in addends:
                total += abs(weight) * np.abs(addend, dtype=np.float64)
            return {"total": total}

        return self.in_floats().assemble(of_part)["total"]

    def finish_exactly(self, total: np.ndarray) -> np.ndarray:
        """The epilogue of a main loop's sum, in float64."""
        values = self.epilogue.alpha * total.astype(np.float64)
        for weight, addend in self.epilogue.addends:
            values = values + weight * addend.astype(np.float64)
        return activate(values, self.epilogue.activation, self.epilogue.reserve)

    # How it runs.

    @abstractmethod
    def plan(self, device: Device) -> ProductProgram: ...

    @property
    def separate_steps(self) -> tuple[str, ...]:
        return () if self.epilogue.fused else tuple(self.epilogue.step_names)

    def add_inputs(self, graph: Graph) -> None:
        self.a.add_to(graph, "a")
        self.b.add_to(graph, "b")

    def add_kernels(self, graph: Graph, separate_steps: Sequence[str]) -> None:
        """The product of the graph's unused nodes, and then the separate steps of its epilogue."""
        inputs, attrs = graph.unused(), self.attributes
        parts: dict[str, tuple[list[int], dict[str, Any]]] = {}
        epilogue = self.epilogue
        for step in epilogue.step_names:
            if step == "multiply":
                parts[step] = [], {"alpha": epilogue.alpha}
            elif step == "add" and self.c:
                role = "c" if self.operator in ("mma", "addmm", "baddbmm") else "bias"
                weight = {} if epilogue.beta == 1 else {"beta": epilogue.beta}
                parts[step] = [self.c.add_to(graph, role)], weight
            elif epilogue.reserve is not None:
                reserve = graph.tensor("reserve", self.shape, self.a.format.name)
                parts[step] = [reserve], {"activation": step}
            else:
                parts[step] = [], {"activation": step}
        for step in parts.keys() - set(separate_steps):
            inputs += parts[step][0]
            attrs |= parts[step][1]
        graph.kernel(
            self.name, sorted(inputs), self.shape, self.output.name, **dict(sorted(attrs.items()))
        )
        for step in separate_steps:
            others, own = parts[step]
            graph.step(step, *others, **{k: v for k, v in own.items() if k != "activation"})

    # Its parts, for a kind that is too large to lay out at once.

    def parts(self) -> Iterator[tuple[Any, "MatrixProduct"]]:
        """Smaller problems that make up this one, each with its index in the output."""
        yield ..., self

    def assemble(self, compute: Callable[["MatrixProduct", Any], Arrays]) -> Arrays:
        """Call `compute(part, index)` for each part, and put its arrays together in `shape`."""
        whole: Arrays = {}
        for index, part in self.parts():
            for name, values in compute(part, index).items():
                if index is ...:
                    whole[name] = values.reshape(self.shape)
                else:
                    whole.setdefault(name, np.empty(self.shape, values.dtype))
                    whole[name][index] = values.reshape(whole[name][index].shape)
        return whole

    # Its windows.

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Batches that share one b count as one matrix."""
        *batch, rows, columns = product_shape(self.left, self.right)
        count = math.prod(batch)
        return (1, count * rows, columns) if self.right.ndim == 2 else (count, rows, columns)

    @property
    def place(self) -> Window:
        _, rows, columns = self.matrices
        return self.part_of or Window(self, (rows, columns), np.arange(rows), np.arange(columns))

    def window(self, matrix: int, rows: Positions, columns: Positions) -> "MatrixProduct":
        return self._cut(matrix, rows, columns)

    def _cut(self, matrix: int, rows: Positions, columns: Positions) -> Self:
        whole, shape, all_rows, all_columns = self.place
        window = Window(whole, shape, all_rows[rows], all_columns[columns])
        *batch, height, width = product_shape(self.left, self.right)
        lines: tuple[Any, ...] = (rows,)
        if batch:
            flat = matrix * height + np.arange(len(all_rows))[rows]
            lines = np.unravel_index(flat, (*batch, height))
        left = np.broadcast_to(self.left, (*batch, height, self.length))[lines]
        right = np.broadcast_to(self.right, (*batch, self.length, width))
        right = right[np.unravel_index(matrix, batch)] if self.right.ndim > 2 else self.right

        def picked(x: np.ndarray | None) -> np.ndarray | None:
            return x if x is None else (x[lines] if x.ndim > 1 else x)[..., columns]

        addend, reserve = picked(self.epilogue.addend), picked(self.epilogue.reserve)
        return replace(
            self.with_matrices(left, right[:, columns]),
            c=None if self.c is None or addend is None else Operand(addend, self.c.format),
            shape=(len(window.rows), len(window.columns)),
            epilogue=replace(self.epilogue, addend=addend, reserve=reserve),
            part_of=window,
        )

    def with_matrices(self, left: np.ndarray, right: np.ndarray) -> Self:
        a, b = Operand(left, self.a.format), Operand(right, self.b.format)
        return replace(self, a=a, b=b, left=left, right=right)

    def reordered(self, ks: np.ndarray) -> Self:
        return self.with_matrices(self.left[:, ks], self.right[ks])
