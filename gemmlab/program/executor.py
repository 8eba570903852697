"""The one path from a program to its bits. What is explained or sampled runs here too."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gemmlab.batches import product_shape
from gemmlab.engines.engine import Engine
from gemmlab.exact.matmul import exact_gemm
from gemmlab.formats.records import TF32
from gemmlab.formats.rounding import round_array
from gemmlab.program.arithmetic import Arithmetic
from gemmlab.program.conversions import Conversion, Factors
from gemmlab.program.epilogue import scale_and_add
from gemmlab.program.main_loop import MainLoop, in_schedule_order
from gemmlab.program.output_tiles import run_by_tile
from gemmlab.program.problem import Problem
from gemmlab.program.program import Program

OPERANDS, UNIT, SCHEDULE, EPILOGUE = "operands", "unit", "schedule", "epilogue"
OUTPUT = "output rounding"
UNSEEN = "device"  # every stage after the cast, where they cannot be told apart
STAGES = (OPERANDS, UNIT, SCHEDULE, EPILOGUE, OUTPUT)


@np.errstate(all="ignore")
def execute(
    program: Program, engine: Engine, record: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """The output under the key OUTPUT, and the values at the points that `record` names.

    For a stage, that is the output as it would be if every later stage were exact; OPERANDS is left
    out where nothing is lost in it. For a step of the epilogue, it is that step's result.
    """
    whole = (
        program.problem if type(program.conversion) is Conversion else program.problem.in_floats()
    )

    def of_part(part: Problem, _: object) -> dict[str, np.ndarray]:
        own = program if part is program.problem else replace(program, problem=part)
        return _execute_part(own, engine, record)

    return whole.assemble(of_part)


def _execute_part(
    program: Program, engine: Engine, record: Collection[str]
) -> dict[str, np.ndarray]:
    problem, arithmetic, found = program.problem, Arithmetic.of(program.unit), {}

    factors = program.conversion.apply(problem)
    if OPERANDS in record and (program.conversion.is_lossy or problem.was_rounded):
        exact = exact_gemm(*as_read(program, factors)) * (factors.product_scale or 1)
        found[OPERANDS] = problem.finish_exactly(exact)

    exact_sum = np.zeros(product_shape(factors.left, factors.right)) if UNIT in record else None
    factors = in_schedule_order(program, factors)
    loop = MainLoop(program, factors, engine, problem.epilogue, exact_sum)
    values = run_by_tile(loop) if program.schedule.varies_by_output else loop.run()
    holds_addend = loop.holds_addend
    rest = problem.with_epilogue(alpha=1, beta=0) if holds_addend else problem
    if exact_sum is not None:
        found[UNIT] = (rest if program.starts_from_c else problem).finish_exactly(exact_sum)
    if SCHEDULE in record:
        found[SCHEDULE] = rest.finish_exactly(values)

    for step in program.epilogue:
        if not (holds_addend and step is scale_and_add):
            values = step(values, problem, arithmetic)
        if step.__name__ in record:
            found[step.__name__] = values
    if EPILOGUE in record:
        found[EPILOGUE] = values

    is_rounded = problem.output == arithmetic.format and problem.epilogue.fused
    return found | {OUTPUT: values if is_rounded else arithmetic.store(values, problem.output)}


def as_read(program: Program, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """The two matrices without the low bits that a unit ignores in TF32."""
    left, right = factors.left, factors.right
    if TF32 not in program.conversion.formats:
        return left, right
    return round_array(left, TF32, "toward_zero"), round_array(right, TF32, "toward_zero")
