"""The products that a test would run on each seed: drawn afresh, or cut from the user's own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gemmlab.analysis.arguments import whole_numbers
from gemmlab.analysis.computation import Computation
from gemmlab.analysis.families import FAMILIES, Distribution
from gemmlab.analysis.sampling import sample_size
from gemmlab.backends.choice import AnyDevice
from gemmlab.errors import InputError, NotModelledError, choose
from gemmlab.formats.tensors import read_values
from gemmlab.kinds.attention import Attention
from gemmlab.kinds.problem import Problem
from gemmlab.kinds.product import MatrixProduct, Window

# One seed's problem for each device, and with None that of the operands as given.
Trial = Callable[[AnyDevice | None], Problem]

_WHOLE = 1024  # trials' worth of work, up to which the user's own matrices are also run whole
_OUTSTANDING = 16  # times the median line's largest value
_NO_PLAIN_PRODUCTS = ("conv2d", "conv_transpose2d", "attention")


class Trials(NamedTuple):
    """`sample` is the rows and columns that one trial computes, of `outputs` in all."""

    outputs: int
    length: int
    sample: tuple[int, int]
    of_seed: Callable[[int], Trial]
    wholes: Sequence[Trial] = ()  # every output of the user's largest products, if the seeds sample
    shuffled: int = 0  # the columns of a drawn product, which each trial shuffles to pick some
    is_a_gemm: bool = True  # torch's flags for 16-bit partial sums reach no other kernel

    @property
    def is_drawn(self) -> bool:
        """Whether each seed draws its operands, and does not take the user's own."""
        return self.shuffled > 0


def drawn_trials(
    shape: object, inputs: Distribution, op: Any, options: dict[str, Any], work: float | None
) -> Trials:
    if len(sizes := whole_numbers(shape, "shape")) != 3:
        raise InputError(f"shape is (M, K, N), not {shape!r}")
    if max(sizes) >= 2**63:
        raise InputError("each size in shape must be below 2**63, as a tensor's is")
    if unfit := [key for key in ("c", "v", "scale_a", "scale_b") if options.get(key) is not None]:
        raise InputError(f"{unfit[0]} belongs to your own operands: pass a and b in place of shape")
    rows, length, columns = sizes
    bias = None if options.get("bias") is None else read_values(options["bias"], "bias")[0]
    if bias is not None and bias.shape != (columns,):
        raise InputError(f"the bias must have the shape ({columns},), not {bias.shape}")
    call = Computation.of(np.zeros(()), np.zeros(()), op, options)
    if call.operator in _NO_PLAIN_PRODUCTS:
        raise InputError(f"shape is that of a matrix product: give {call.operator} its operands")
    call.name_unused()
    if call.operator != "scaled_mm" and "dtype" not in call.options:
        call = call.varied(dtype="float16" if call.recipe else "float32")
    sample = sample_size(rows, columns, length, work)

    def of_seed(seed: int) -> Trial:
        rng = np.random.default_rng([seed, *sizes])
        a, b = _lines(inputs, rng, sample, length)
        own_columns = np.sort(rng.permutation(columns)[: len(b)])
        own_rows = np.sort(rng.choice(rows, len(a), replace=False))
        own = replace(call, a=a, b=b if call.is_linear else b.T)
        own = own if bias is None else own.varied(bias=bias[own_columns])

        def trial(device: AnyDevice | None) -> Problem:
            """The drawn lines stand at those places of the whole output, for orders that care."""
            part = own.problem(device) if device else own.ideal()
            assert isinstance(part, MatrixProduct)
            return replace(part, part_of=Window(part, (rows, columns), own_rows, own_columns))

        return trial

    return Trials(rows * columns, length, sample, of_seed, shuffled=columns)


def _lines(
    inputs: Distribution, rng: np.random.Generator, counts: tuple[int, int], length: int
) -> list[np.ndarray]:
    """So many rows of a and columns of b, both as rows."""
    if not callable(inputs):
        both = FAMILIES[choose("input family", inputs, FAMILIES)](rng, (2, max(counts), length))
        return [lines[:count] for lines, count in zip(both, counts, strict=True)]
    shapes = [(count, length) for count in counts]
    a, b = (read_values(inputs(rng, shape), "inputs' result")[0] for shape in shapes)
    if [a.shape, b.shape] != shapes:
        raise InputError(f"inputs returned the shape {a.shape} for {shapes[0]}")
    return [a.astype(np.float64), b.astype(np.float64)]


def given_trials(call: Computation, work: float | None, is_live: bool) -> Trials:
    """Seed 0 keeps K's order and takes the largest rows and columns.

    Each other seed shuffles K, which leaves the exact result as it is, and takes other outputs.
    """
    call.name_unused()
    is_a_gemm = call.operator not in _NO_PLAIN_PRODUCTS
    if is_live and not is_a_gemm:
        raise NotModelledError(
            f"a tolerance for {call.operator} runs parts of it, for which a live "
            "library would choose other kernels: name the device's profile instead"
        )
    ideal = call.ideal()
    (matrices, rows, columns), length = ideal.matrices, ideal.length
    if not (outputs := matrices * rows * columns) * length:
        raise InputError("the product is empty, so it has no error to fit a tolerance to")
    sample = sample_size(rows, columns, length, work)
    known: dict[int, Problem] = {}  # by the device's id, as a profile has no hash

    def whole(device: AnyDevice | None) -> Problem:
        if id(device) not in known:
            known[id(device)] = call.problem(device) if device else ideal
        return known[id(device)]

    def whole_matrix(matrix: int, device: AnyDevice | None) -> Problem:
        return whole(device).window(matrix, slice(None), slice(None))

    @cache
    def sizes_in(matrix: int) -> list[np.ndarray]:
        """The largest magnitude in each of a's M rows, and in each of b's N columns."""
        left, right, *_ = whole_matrix(matrix, None).terms()
        return [np.abs(x).max(1) for x in (left, right.T)]

    chances = _chances_of_matrices(ideal) if matrices > 1 else np.ones(1)
    largest_first = np.argsort(-chances, kind="stable").tolist()

    def of_seed(seed: int) -> Trial:
        rng, matrix = np.random.default_rng(seed), largest_first[0]
        if seed and matrices > 1:
            matrix = int(rng.choice(matrices, p=chances))
        orders = [rng.permutation(n) for n in (rows, columns)]
        if seed == 0:
            orders = [np.argsort(-x, kind="stable") for x in sizes_in(matrix)]
        elif matrices == 1 or is_a_gemm:
            pairs = zip(orders, sizes_in(matrix), sample, strict=True)
            orders = [_outstanding_first(order, x, count // 2) for order, x, count in pairs]
        picked = [np.sort(order[:count]) for order, count in zip(orders, sample, strict=True)]

        def trial(device: AnyDevice | None) -> Problem:
            block = whole(device).scale_length
            ks, count = np.arange(length), length // block
            if seed:
                order = np.random.default_rng([seed, length]).permutation(count)
                ks[: count * block] = ks[: count * block].reshape(count, block)[order].ravel()
            return whole(device).window(matrix, *picked).reordered(ks)

        return trial

    affordable = min(_WHOLE * (work or math.inf) / (rows * columns * length), matrices)
    run_whole = largest_first[: int(affordable)] if outputs > math.prod(sample) else []
    wholes = [partial(whole_matrix, matrix) for matrix in run_whole]
    return Trials(outputs, length, sample, of_seed, wholes, is_a_gemm=is_a_gemm)


def _chances_of_matrices(problem: Problem) -> np.ndarray:
    """The chance that a seed takes each matrix of a batch, by the square of its size."""

    def largest(x: np.ndarray) -> np.ndarray:
        return np.abs(x).max((-2, -1)).astype(np.float64)

    sizes = np.ones(problem.matrices[0])
    if isinstance(problem, Attention):
        sizes = largest(problem.values).ravel()
    elif problem.operator not in _NO_PLAIN_PRODUCTS:
        left, right, *_ = problem.terms()
        sizes = (largest(left) * largest(right)).ravel()
    chances = np.nan_to_num(np.square(sizes / (sizes.max() or 1)), nan=1) + 1e-9
    return chances / chances.sum()


def _outstanding_first(order: np.ndarray, sizes: np.ndarray, most: int) -> np.ndarray:
    """A few lines may make all the large errors, as among padding, and chance would miss them."""
    first = order[sizes[order] > _OUTSTANDING * np.median(sizes)][:most]
    return np.concatenate([first, order[~np.isin(order, first)]])
