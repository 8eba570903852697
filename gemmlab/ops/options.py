"""The keywords that the library products share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from gemmlab.activations import get_activation
from gemmlab.backends.choice import AnyDevice
from gemmlab.errors import RefusedError
from gemmlab.formats.records import Format, storage_format
from gemmlab.ops.dispatch import DeviceLike, resolve
from gemmlab.ops.operands import (
    accumulator_format,
    output_format,
    read_flag,
    read_operand,
    read_scalar,
)
from gemmlab.ops.shapes import Lowered
from gemmlab.ops.unused import read_schedule
from gemmlab.program.operand import Operand
from gemmlab.program.problem import Epilogue, Problem
from gemmlab.program.schedule import Schedule

ScheduleLike = Schedule | str | dict[str, object] | None
Kind = TypeVar("Kind", bound=Problem)


@dataclass(frozen=True)
class Options:
    """As the caller gave them; `gl.matmul` says what they mean."""

    device: DeviceLike
    dtype: object = None
    out_dtype: object = None
    accumulate: object = None
    mode: str | None = None
    schedule: ScheduleLike = None
    activation: str | None = None
    fused: bool = True
    alpha: float = 1
    beta: float = 1
    transpose_a: bool = False
    transpose_b: bool = False

    @cached_property
    def target(self) -> AnyDevice:
        return resolve(self.device)

    def output(self, operand: Format) -> Format:
        return output_format(operand, self.out_dtype, self.has_library)

    @property
    def has_library(self) -> bool:
        return getattr(self.target, "has_library", True)

    @property
    def reads_as_stored(self) -> bool:
        """Whether the operands will go to an engine."""
        return not self.target.is_live and read_scalar(self.alpha, "alpha") != 0

    def problem(
        self, kind: type[Kind], operator: str, a: Operand, b: Operand, lowered: Lowered, **own: Any
    ) -> Kind:
        """The product, without an addend. `own` are the other fields of its kind."""
        left, right, shape = lowered
        alpha = read_scalar(self.alpha, "alpha")
        if alpha == 0 and self.fused:  # as in BLAS, the operands are then not read
            left, right = left[..., :0], right[..., :0, :]
        output = self.output(a.format)
        activation, fused = get_activation(self.activation), read_flag(self.fused, "fused")
        if self.mode is not None:
            own["mode"] = self.mode
        return kind(
            operator=operator, a=a, b=b, left=left, right=right, shape=shape,
            accumulator=accumulator_format(a.format, output, self.accumulate, self.target),
            epilogue=Epilogue(output, alpha, activation=activation, fused=fused),
            schedule=None if self.schedule is None else read_schedule(self.schedule),
            **own,
        )  # fmt: skip

    def addend(self, c: object, name: str, problem: Problem) -> Operand:
        """c or the bias, in the operands' type or in the output's, to which `dtype` casts it."""
        is_cast = self.dtype is not None or not hasattr(c, "dtype")
        is_cast = is_cast or problem.output.is_integer
        addend = read_operand(c, name, problem.output if is_cast else None)
        valid = dict.fromkeys([storage_format(problem.a.format).name, problem.output.name])
        if addend.format.name not in valid and (self.has_library or addend.format.bits == 64):
            raise RefusedError(
                f"{name} is {addend.format.name}, and must be {' or '.join(valid)}: "
                "pass dtype= to cast every operand"
            )
        return addend
