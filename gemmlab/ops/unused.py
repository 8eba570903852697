"""Name the arguments that a call accepts, and that cannot change its result."""

from gemmlab.errors import warn
from gemmlab.formats.records import Format
from gemmlab.ops.scales import read_number
from gemmlab.program.schedule import Schedule, get_schedule


def read_schedule(schedule: object) -> Schedule:
    """As `get_schedule`, with a warning for the fields that one chain has no use for."""
    given = get_schedule(schedule)
    used = vars(in_effect(given))
    if idle := [f"{name}={value!r}" for name, value in vars(given).items() if value != used[name]]:
        warn(f"the schedule has one chain, so it does not use {', '.join(idle)}: set splits too")
    return given


def in_effect(schedule: Schedule) -> Schedule:
    """The same arithmetic, without the fields that have no effect."""
    return schedule if schedule.splits > 1 else Schedule(promote_every=schedule.promote_every)


def check_result_scale(scale_result: object, output: Format) -> None:
    if scale_result is None or output.bits == 8 or read_number(scale_result, "scale_result") == 1:
        return
    warn(
        f"scale_result is not used: as in torch, it scales an FP8 output only, and this one is "
        f"{output.name}. Multiply scale_a by it instead"
    )
