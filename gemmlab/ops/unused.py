"""Name the arguments that a call accepts, and that cannot change its result."""

from gemmlab.errors import warn
from gemmlab.formats.records import Format
from gemmlab.ops.scales import read_number
from gemmlab.program.schedule import Schedule, get_schedule, in_effect


def read_schedule(schedule: object) -> Schedule:
    """As `get_schedule`, with a warning for the fields that have no effect."""
    given = get_schedule(schedule)
    used = vars(in_effect(given))
    if idle := [f"{name}={value!r}" for name, value in vars(given).items() if value != used[name]]:
        if given.is_split:
            warn(f"this schedule does not use {', '.join(idle)}: it has {given}")
        else:
            warn(
                f"the schedule has one chain, so it does not use {', '.join(idle)}: set splits too"
            )
    return given


def check_result_scale(scale_result: object, output: Format) -> None:
    if scale_result is None or output.bits == 8 or read_number(scale_result, "scale_result") == 1:
        return
    warn(
        f"scale_result is not used: as in torch, it scales an FP8 output only, and this one is "
        f"{output.name}. Multiply scale_a by it instead"
    )
