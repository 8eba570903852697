"""The matrix product that a call asks for, whatever device will run it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gemmlab.activations import activate
from gemmlab.batches import product_shape
from gemmlab.formats.records import Format
from gemmlab.formats.tensors import without_repeats
from gemmlab.formats.words import holds_words, widened
from gemmlab.program.operand import Operand
from gemmlab.program.schedule import Positions, Schedule

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Epilogue:
    """out = activation(alpha·sum + beta·addend), rounded to `output`.

    `addend` has the product's shape, or is one row. With a `reserve`, the activation is its
    gradient at those inputs. If not `fused`, each step is a kernel of its own, which stores the
    output type.
    """

    output: Format
    alpha: float = 1.0
    beta: float = 0.0
    addend: np.ndarray | None = None
    activation: str | None = None
    reserve: np.ndarray | None = None
    fused: bool = True

    @property
    def addends(self) -> list[tuple[float, np.ndarray]]:
        return [(self.beta, self.addend)] if self.addend is not None and self.beta else []

    @property
    def step_names(self) -> list[str]:
        """The names that its steps have as kernels of their own."""
        activation = f"{self.activation}_grad" if self.reserve is not None else self.activation
        needed = {"multiply": self.alpha != 1, "add": self.addends, activation: activation}
        return [name for name, is_needed in needed.items() if name and is_needed]

    def describe(self) -> dict[str, Any]:
        names = ("alpha", "beta", "activation", "fused")
        return {name: getattr(self, name) for name in names} | {"output": self.output.name}


class Terms(NamedTuple):
    """alpha·(left @ right) plus each weight·array: a problem's meaning, in exact values."""

    left: np.ndarray
    right: np.ndarray
    alpha: float
    addends: list[tuple[float, np.ndarray]]


class Window(NamedTuple):
    """Which rows and columns of the whole problem's output a problem computes."""

    whole: "Problem"
    shape: tuple[int, int]  # the rows and columns of the whole output
    rows: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The epilogue of left @ right, reshaped to `shape`. Each kind of call has a subclass.

    `a`, `b` and `c` are the operands in the caller's shapes, which a live device needs. `left`
    (..., M, K), `right` (..., K, N) and the epilogue's addend are views of them. `schedule` is the
    caller's own, if any. `part_of` is None for a whole problem.
    """

    operator: str
    a: Operand
    b: Operand
    c: Operand | None = None
    left: np.ndarray
    right: np.ndarray
    shape: tuple[int, ...]
    accumulator: Format
    epilogue: Epilogue
    schedule: Schedule | None = None
    part_of: Window | None = None

    @property
    def output(self) -> Format:
        return self.epilogue.output

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.a.format, self.b.format

    @property
    def format_names(self) -> str:
        a, b = self.formats
        return a.name if a == b else f"{a.name} times {b.name}"

    @property
    def length(self) -> int:
        """K."""
        return self.left.shape[-1]

    @property
    def was_rounded(self) -> bool:
        """Whether an earlier kernel of the same call rounded an operand."""
        return False

    @cached_property
    def largest(self) -> tuple[float, ...]:
        """The largest magnitude in each of the whole problem's two matrices."""
        if self.part_of:
            return self.part_of.whole.largest
        return tuple(
            float(np.abs(without_repeats(x)).max(initial=0)) for x in (self.left, self.right)
        )

    def gemms(self) -> list[tuple[int, int, int, int]]:
        """Each product's (batch, M, K, N)."""
        *batch, rows, columns = product_shape(self.left, self.right)
        return [(math.prod(batch), rows, self.length, columns)]

    def in_floats(self) -> Self:
        """With any operand that holds words widened. Only an engine can read those."""
        if not (holds_words(self.left) or holds_words(self.right)):
            return self
        a, b = (replace(x, values=widened(x.values, x.format)) for x in (self.a, self.b))
        right = b.values.T if self.operator == "linear" else b.values
        left, right = a.values.reshape(self.left.shape), right.reshape(self.right.shape)
        return replace(self, a=a, b=b, left=left, right=right)

    def with_epilogue(self, **changes: Any) -> Self:
        return replace(self, epilogue=replace(self.epilogue, **changes))

    def with_addend(self, c: Operand, view: np.ndarray, beta: float = 1.0) -> Self:
        return replace(self, c=c, epilogue=replace(self.epilogue, addend=view, beta=beta))

    def as_gemm(self, **changes: Any) -> "Gemm":
        """A plain product with this one's operands and epilogue, but for the changes."""
        return Gemm(**{f.name: getattr(self, f.name) for f in fields(Problem)} | changes)

    def describe_operands(self) -> dict[str, Any]:
        named = {"a": self.a, "b": self.b, "c": self.c}
        return {name: operand.describe() for name, operand in named.items() if operand}

    # What it means.

    def terms(self) -> Terms:
        return Terms(self.left, self.right, self.epilogue.alpha, self.epilogue.addends)

    def finish_exactly(self, total: np.ndarray) -> np.ndarray:
        """The epilogue of a main loop's sum, in float64."""
        values = self.epilogue.alpha * total.astype(np.float64)
        for weight, addend in self.epilogue.addends:
            values = values + weight * addend.astype(np.float64)
        return activate(values, self.epilogue.activation, self.epilogue.reserve)

    # Its parts, for a kind that is too large to lay out at once.

    def parts(self) -> Iterator[tuple[Any, "Problem"]]:
        """Smaller problems that make up this one, each with its index in the output."""
        yield ..., self

    def assemble(self, compute: Callable[["Problem", Any], Arrays]) -> Arrays:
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

    # Windows: some of its outputs as a problem of their own, with the whole one's very values.

    @property
    def matrices(self) -> tuple[int, int, int]:
        """The output as (matrices, rows, columns). Batches that share one b count as one matrix."""
        *batch, rows, columns = product_shape(self.left, self.right)
        count = math.prod(batch)
        return (1, count * rows, columns) if self.right.ndim == 2 else (count, rows, columns)

    @property
    def place(self) -> Window:
        _, rows, columns = self.matrices
        return self.part_of or Window(self, (rows, columns), np.arange(rows), np.arange(columns))

    def window(self, matrix: int, rows: Positions, columns: Positions) -> Self:
        """These rows and columns of one of its `matrices`."""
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

    @property
    def scale_length(self) -> int:
        """The positions along K that share a scale, and so must stay together."""
        return 1

    def reordered(self, ks: np.ndarray) -> Self:
        """A window with K in another order, which keeps whole runs of `scale_length`."""
        return self.with_matrices(self.left[:, ks], self.right[ks])


@dataclass(frozen=True, kw_only=True)
class Gemm(Problem):
    """A library's product. `mode` is the compute mode that the caller named.

    In a backward pass, `unrounded_left` is what an earlier kernel rounded to give `left`.
    """

    mode: str | None = None
    unrounded_left: np.ndarray | None = None

    @property
    def was_rounded(self) -> bool:
        return self.unrounded_left is not None

    def terms(self) -> Terms:
        terms = super().terms()
        return terms if self.unrounded_left is None else terms._replace(left=self.unrounded_left)

    def window(self, matrix: int, rows: Positions, columns: Positions) -> Self:
        """Whatever the operator was, a live device runs a window as addmm."""
        return replace(super().window(matrix, rows, columns), operator="addmm")


class Sum(Gemm):
    """The sum of each row of a, taken outside the matrix unit: b is all ones."""


@dataclass(frozen=True, kw_only=True)
class Instruction(Problem):
    """One chain on the bare unit, from c. `instruction` names a variant of the unit."""

    instruction: str | None
