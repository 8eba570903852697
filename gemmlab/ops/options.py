"""The keywords that the library products share."""

from dataclasses import dataclass

from gemmlab.activations import get_activation
from gemmlab.backends.live_device import LiveDevice
from gemmlab.backends.problem import Operand, Problem
from gemmlab.devices.device import Device
from gemmlab.kernels.schedule import Schedule
from gemmlab.ops.dispatch import DeviceLike
from gemmlab.ops.operands import accumulator_format, output_format, read_flag
from gemmlab.ops.shapes import Lowered
from gemmlab.ops.unused import read_schedule

ScheduleLike = Schedule | str | dict[str, object] | None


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

    def problem(
        self,
        operator: str,
        a: Operand,
        b: Operand,
        lowered: Lowered,
        target: Device | LiveDevice,
        alpha: float = 1.0,
    ) -> Problem:
        """The product, without an addend."""
        left, right, shape = lowered
        if alpha == 0 and self.fused:  # as in BLAS, the operands are then not read
            left, right = left[..., :0], right[..., :0, :]
        output = output_format(a.format, self.out_dtype)
        return Problem(
            operator, a, b, None, left, right, None, shape,
            output, accumulator_format(a.format, output, self.accumulate, target), alpha,
            schedule=None if self.schedule is None else read_schedule(self.schedule),
            activation=get_activation(self.activation),
            fused=read_flag(self.fused, "fused"), mode=self.mode,
        )  # fmt: skip
