"""What one device will run for one call."""

from dataclasses import dataclass

from gemmlab.evidence import Plan
from gemmlab.program.conversions import Conversion
from gemmlab.program.epilogue import Step
from gemmlab.program.problem import Problem
from gemmlab.program.schedule import Schedule
from gemmlab.units.unit import Unit


@dataclass(frozen=True)
class Program:
    """A problem, and every choice that a device makes for it. `devices.plan.plan` makes one.

    Only `problem` holds arrays, so the same choices serve any window of it.

    Attributes
    ----------
    problem
        The operands, and the window of outputs that is wanted within the whole shape.
    conversion
        What is done to the operands before the unit sees them.
    unit, schedule
        The main loop: which k go to which chain of the unit, and how the chains join.
    epilogue
        The steps from the main loop's sum to the last rounding.
    description
        All this in words, with the evidence for each stage. It becomes `Result.plan`.
    starts_from_c
        Whether the chain starts from the addend, as a bare instruction's does, and not from +0.
    """

    problem: Problem
    conversion: Conversion
    unit: Unit
    schedule: Schedule
    epilogue: tuple[Step, ...]
    description: Plan
    starts_from_c: bool = False
