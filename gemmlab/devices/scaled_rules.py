"""Hold a scaled product against what a profile's library accepts."""

from collections.abc import Callable, Iterable

from gemmlab.devices.device import Device
from gemmlab.devices.registry import packaged_devices
from gemmlab.devices.schema import ScaledCall, ScaledLibrary
from gemmlab.errors import NotModelledError, RefusedError
from gemmlab.formats.records import FLOAT32
from gemmlab.program.quantised import Scaled

_NO_LIBRARY = ScaledLibrary.model_construct(calls=())


def scaled_library(device: Device) -> ScaledLibrary:
    library = device.profile.library.scaled_mm
    if library is None and not device.has_library:
        return _NO_LIBRARY
    if library is None:
        able = [name for name, other in packaged_devices().items() if other.recipes]
        raise RefusedError(
            f"{device.name} has no scaled matmul: FP8 needs compute capability 8.9, MI300 or "
            f"RDNA4. Choose from {', '.join(able)}"
        )
    return library


def check_call(problem: Scaled, device: Device) -> None:
    """Raise RefusedError, naming the first of the library's rules that the call breaks."""
    if not device.has_library:
        return
    library, (a, b) = scaled_library(device), (fmt.name for fmt in problem.formats)
    calls, output, recipe = list(library.calls), problem.output, problem.scaling.recipe.name
    length, columns = problem.place.whole.right.shape
    has_scale_codes = problem.scaling.recipe.scale_format != FLOAT32
    if has_scale_codes and recipe in device.recipes and output.bits == 8:
        raise NotModelledError(
            f"an FP8 output of {recipe} has block scales of its own, which gemmlab does not "
            "model: pass out_dtype='bfloat16', 'float16' or 'float32'"
        )

    def require(
        holds: Callable[[ScaledCall], bool],
        rule: str,
        choices: Callable[[ScaledCall], Iterable[str]] = lambda call: (),
    ) -> None:
        nonlocal calls
        valid = dict.fromkeys(choice for call in calls for choice in choices(call))
        calls = [call for call in calls if holds(call)]
        if not calls:
            advice = f". Choose from {', '.join(valid)}" if valid else ""
            raise RefusedError(f"scaled_mm on {device.name} {rule}{advice}")

    require(lambda c: recipe in c.recipes, f"has no {recipe} scaling", lambda c: c.recipes)
    require(
        lambda c: a in c.a and b in c.b,
        f"refuses {a} times {b} with {recipe} scaling",
        lambda c: (f"{x} times {y}" for x in c.a for y in c.b),
    )
    require(
        lambda c: output.name in c.outputs,
        f"refuses a {output.name} output from {a} times {b} with {recipe} scaling",
        lambda c: (f"out_dtype={name}" for name in c.outputs),
    )
    k, n = calls[0].k_multiple, calls[0].n_multiple
    require(lambda c: length % c.k_multiple == 0, f"needs K divisible by {k}, and K is {length}")
    require(lambda c: columns % c.n_multiple == 0, f"needs N divisible by {n}, and N is {columns}")
    if problem.fast_accumulation:
        require(lambda c: c.fast_accumulation, f"refuses use_fast_accum with {a}")
    if problem.c:
        bias, allowed = problem.c.format.name, library.biases.get(output.name, ())
        rule = f"needs a {' or '.join(allowed)} bias for a {output.name} output, not {bias}"
        rule = rule if allowed else f"refuses a bias with a {output.name} output"
        require(lambda c: bias in allowed, rule)
