"""The steps that take a main loop's sum to the output, short of its last rounding.

A step is a function of the values so far, the problem and the chip's arithmetic.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmlab.activations import activate
from gemmlab.formats.records import FLOAT16, FLOAT32
from gemmlab.program.arithmetic import Arithmetic
from gemmlab.program.problem import Epilogue, Problem
from gemmlab.program.quantised import Scaled

Step = Callable[[np.ndarray, Any, Arithmetic], np.ndarray]


def library_steps(epilogue: Epilogue) -> tuple[Step, ...]:
    if epilogue.fused:
        return (scale_and_add, activation) if epilogue.activation else (scale_and_add,)
    separate = {"multiply": separate_multiply, "add": separate_add}
    return tuple(separate.get(name, separate_activation) for name in epilogue.step_names)


def addend(epilogue: Epilogue, arithmetic: Arithmetic) -> np.ndarray:
    """beta·c in the accumulator's type; +0 without c, or with beta = 0."""
    if epilogue.addend is None or (beta := arithmetic.rounded(epilogue.beta)) == 0:
        return np.zeros((), arithmetic.format.carrier)
    c = arithmetic.finish(epilogue.addend) if arithmetic.flushes else epilogue.addend
    return c if beta == 1 else arithmetic.finish(beta * c)


def scale_and_add(values: np.ndarray, problem: Problem, arithmetic: Arithmetic) -> np.ndarray:
    alpha, c = problem.epilogue.alpha, addend(problem.epilogue, arithmetic)
    if alpha == 1 and arithmetic.format == FLOAT32 and not arithmetic.flushes:
        return values + c
    return arithmetic.multiply_add(arithmetic.rounded(alpha), values, c)


def activation(values: np.ndarray, problem: Problem, arithmetic: Arithmetic) -> np.ndarray:
    """One correctly rounded operation."""
    epilogue = problem.epilogue
    return arithmetic.rounded(activate(values, epilogue.activation, epilogue.reserve))


def separate_multiply(values: np.ndarray, problem: Problem, arithmetic: Arithmetic) -> np.ndarray:
    own = _elementwise(arithmetic)
    return own.finish(own.rounded(problem.epilogue.alpha) * own.store(values, problem.output))


def separate_add(values: np.ndarray, problem: Problem, arithmetic: Arithmetic) -> np.ndarray:
    own = _elementwise(arithmetic)
    if own.rounded(problem.epilogue.beta) == 0:
        return values
    return own.finish(own.store(values, problem.output) + addend(problem.epilogue, own))


def separate_activation(values: np.ndarray, problem: Problem, arithmetic: Arithmetic) -> np.ndarray:
    own = _elementwise(arithmetic)
    return activation(own.store(values, problem.output), problem, own)


def _elementwise(arithmetic: Arithmetic) -> Arithmetic:
    """A kernel of its own reads the output type and computes in float32, or in float64."""
    return Arithmetic(FLOAT32) if arithmetic == Arithmetic(FLOAT16) else arithmetic


def scales_and_bias(values: np.ndarray, problem: Scaled, arithmetic: Arithmetic) -> np.ndarray:
    """fma(acc, a's scale · b's, bias), or row-wise a's scale · (b's · acc) + bias."""
    values, arithmetic = values.astype(np.float32, copy=False), Arithmetic(FLOAT32)  # an int32 too
    (a_scale, b_scale), bias = problem.scaling.outer, addend(problem.epilogue, arithmetic)
    if problem.scaling.recipe.name == "row":
        return a_scale * (b_scale * values) + bias
    return arithmetic.multiply_add(a_scale * b_scale, values, bias)


def result_scale(values: np.ndarray, problem: Scaled, arithmetic: Arithmetic) -> np.ndarray:
    return values if problem.scaling.result is None else values * problem.scaling.result
