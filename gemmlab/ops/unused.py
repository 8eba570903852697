"""Name the arguments that a call accepts, and that cannot change its result."""

from gemmlab.errors import warn
from gemmlab.formats.records import Format
from gemmlab.ops.scales import read_number
from gemmlab.program.schedule import Schedule, get_schedule, in_effect


def read_schedule(schedule: object) -> Schedule:
    """As `get_schedule`, with a warning for the fields that have no effect."""
    given = get_schedule(schedule)
    used = vars(in_effect(given))
    if idle := [name for name, value in vars(given).items() if value != used[name]]:
        remedies = {"seed": "join='random'", "output_tile": "stagger, stream_k or a random join"}
        needs = "; ".join(f"{name} needs {remedies.get(name, 'splits')}" for name in idle)
        fields = ", ".join(f"{name}={getattr(given, name)!r}" for name in idle)
        subject = "this schedule" if given.is_split else "the schedule has one chain, so it"
        warn(f"{subject} does not use {fields}: {needs}")
    return given


def check_result_scale(scale_result: object, output: Format) -> None:
    if scale_result is None or output.bits == 8 or read_number(scale_result, "scale_result") == 1:
        return
    warn(
        f"scale_result is not used: as in torch, it scales an FP8 output only, and this one is "
        f"{output.name}. Multiply scale_a by it instead"
    )
