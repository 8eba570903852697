"""Find a profile by its name, an alias or a path."""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gemmlab.devices.device import Device, find_scaled_unit
from gemmlab.devices.names import (
    chip_key,
    contradicts,
    describe_processor,
    processor_profile,
    without_evidence,
)
from gemmlab.devices.schema import FORMAT_VERSION, Profile, ScaledCall
from gemmlab.devices.variation import Variation
from gemmlab.engines.engine import CPU, engine_name
from gemmlab.errors import InputError, prefixed, unknown_name
from gemmlab.evidence import ASSUMED, MEANINGS
from gemmlab.files.settings import SettingsFile, read_record
from gemmlab.formats.records import get_format
from gemmlab.quant.recipes import SCALED_RECIPES

if TYPE_CHECKING:
    import pandas as pd

PROFILES = Path(__file__).with_name("profiles")


class OnEngine(str):
    """A profile's name or path that brings its engine along. In all else it is that string.

    A report gives these to its notebooks, so that any notebook follows `--engine` as it is written.
    """

    engine: str

    def __new__(cls, name: str, engine: str = CPU) -> Self:
        named = super().__new__(cls, name)
        named.engine = engine
        return named


_OWN_ENGINE = OnEngine(CPU)  # the default, which leaves a device the engine that it has


def device(
    name: str | os.PathLike[str] | Device, *, library: bool = True, engine: str | None = _OWN_ENGINE
) -> Device:
    """An emulated device.

    Parameters
    ----------
    name : str, path or device
        A name or an alias in `gl.devices()`, or a profile's .yaml file. Whatever a profile of your
        own claims, its results are labelled assumed. torch's "cpu" means this processor's profile.
    library : bool
        False gives the chip without its vendor library's refusals, for a kernel of your own: any
        recipe of scales, any sizes, and any types of output and bias.
    engine : str
        Where the emulation runs: "cpu", or any NVIDIA or AMD GPU by torch's name, such as "cuda:0".
        The bits are the same, and the results are emulated either way. If it is left out, a device
        keeps its own.

    Returns
    -------
    Device
        It has `name`, `title`, `formats`, `recipes`, `modes`, `engine` and `profile`.
    """
    if not isinstance(library, bool):
        raise InputError(f"library is True or False, not {library!r}")
    if engine is None or engine is _OWN_ENGINE:
        engine = name.engine if isinstance(name, OnEngine) else None
    found = _find(name)
    if engine is not None:
        found = replace(found, engine=engine_name(engine))
        if found.engine != CPU:
            from gemmlab.engines.gpu.launch import find_gpu  # it loads torch

            find_gpu(found.engine)
    return found if library else replace(found, has_library=False)


def _find(name: str | os.PathLike[str] | Device) -> Device:
    if isinstance(name, Device):
        return name
    if str(name).partition(":")[0] == CPU:
        if own := this_cpu():
            return own
        raise InputError(
            "this CPU has no profile: Intel's with AMX and AMD's Zen 5 have, on Linux. Choose "
            "ieee, or write one with `gemmlab probe --live cpu`"
        )
    if type(name).__module__ == "torch":  # its "xpu" is Intel's, and ours is Kunlunxin's
        raise InputError(
            f"{name!r} is a torch device, which names no chip to emulate: pass it to "
            f"gl.live_device, or choose from {', '.join(packaged_devices())}"
        )
    if isinstance(name, os.PathLike) or str(name).lower().endswith((".yaml", ".yml")):
        return _from_file(Path(name).expanduser())
    return _packaged(str(name))


def this_cpu() -> Device | None:
    """The packaged profile of this machine's processor, if it has one."""
    return packaged_devices().get(processor_profile(describe_processor()))


def require_architecture(profile: Device, architecture: str, what: str) -> None:
    """Raise if a GPU of this architecture, such as sm_90, is not what the profile models.

    A CPU goes with any profile, and so does any GPU with a profile that names no known
    architecture.
    """
    modelled, own = _family(profile.profile.architecture), _profile_of(architecture)
    is_known = re.fullmatch(r"(sm_|gfx)\w+|cpu", modelled) or any(
        modelled == _family(known.profile.architecture) for known in packaged_devices().values()
    )
    if architecture == "cpu" or not is_known or modelled == _family(architecture):
        return
    has = f"the profile {own.name}" if own else "no profile: `gemmlab probe` can write one"
    raise InputError(
        f"{what} is not what {profile.name} models: it is {architecture}, which has {has}"
    )


def packaged_like(target: Device | str) -> Device | None:
    """The packaged profile of the same hardware as a profile, or as an architecture like sm_90.

    Of two profiles of one chip, it is the one whose library takes the same scaled products.
    """
    architecture = target if isinstance(target, str) else target.profile.architecture
    family = _family(architecture)
    alike = [d for d in packaged_devices().values() if d.profile.architecture.lower() == family]
    if isinstance(target, Device):
        alike.sort(key=lambda known: _scaled_calls(known) != _scaled_calls(target))
    return alike[0] if alike else None


def compiler_architecture(target: Device) -> str:
    """A name such as sm_90 for the chip that the profile models; empty if it has none."""
    known = packaged_like(target)
    names = (target.profile.architecture, *(known.profile.aliases if known else ()))
    return next((name for name in names if name.startswith(("sm_", "gfx"))), "")


def _scaled_calls(known: Device) -> tuple[ScaledCall, ...]:
    scaled = known.profile.library.scaled_mm
    return tuple(scaled.calls) if scaled else ()


def _profile_of(architecture: str) -> Device | None:
    try:
        return _packaged(architecture)
    except InputError:
        return None


def _family(architecture: str) -> str:
    """The same for sm_80, sm_86 and Ampere."""
    known = _profile_of(architecture) if architecture.startswith(("sm_", "gfx")) else None
    return (known.profile.architecture if known else architecture).lower()


def _packaged(name: str) -> Device:
    known, aliases = packaged_devices(), _aliases()
    if name in known:
        return known[name]
    for text in (name, name.partition(" (")[0]):  # and without a remark, such as a UUID
        if own := known.get(aliases.get(chip_key(text), "")):
            own_names = own.title, own.profile.architecture, *own.profile.aliases
            if not contradicts(name, own_names):
                return own
    if found := without_evidence(name):
        raise InputError(
            f"no profile for {name!r} ({found[0]}): we have no evidence of its arithmetic. "
            f"The nearest profile is {found[1]}, whose bits may differ; on the chip itself, "
            "`gemmlab probe` can write one"
        )
    raise unknown_name("device", name, known, aliases)


@cache
def _aliases() -> dict[str, str]:
    devices = packaged_devices().items()
    return {chip_key(alias): name for name, d in devices for alias in (name, *d.profile.aliases)}


def devices() -> "pd.DataFrame":
    """The packaged profiles, with their formats and the evidence for each format's unit.

    Returns
    -------
    pandas.DataFrame
        A row for each: `profile`, `title`, `architecture`, `formats`, `evidence` and `aliases`.
    """
    import pandas as pd

    return pd.DataFrame(
        {
            "profile": known.name,
            "title": known.title,
            "architecture": known.profile.architecture,
            "formats": ", ".join(known.formats),
            "evidence": _evidence_by_format(known),
            "aliases": ", ".join(known.profile.aliases),
        }
        for known in packaged_devices().values()
    )


@cache
def packaged_devices() -> dict[str, Device]:
    paths = sorted(PROFILES.glob("*.yaml"), key=lambda path: path.stem)
    profiles = (read_record(path, Profile, FORMAT_VERSION) for path in paths)
    return {profile.name: Device(profile) for profile in profiles}


def _from_file(path: Path) -> Device:
    file = SettingsFile(path)
    if "base" in file.values:
        variation = file.record(Variation, FORMAT_VERSION)
        with prefixed(str(path)):
            profile = variation.applied_to(_packaged(variation.base).profile)
    else:
        profile = file.record(Profile, FORMAT_VERSION)
    if Device(profile) in packaged_devices().values():
        return Device(profile)
    assumed = {"evidence": ASSUMED, "source": f"the profile {path.name}"}
    units = [entry.model_copy(update=assumed | {"recorded_pairs": ()}) for entry in profile.units]
    modes = tuple(mode.model_copy(update=assumed) for mode in profile.library.modes)
    library = profile.library.relabelled(assumed, assumed).model_copy(update={"modes": modes})
    return Device(profile.model_copy(update={"units": tuple(units), "library": library}))


def _evidence_by_format(known: Device) -> str:
    by_label: dict[str, list[str]] = {label: [] for label in MEANINGS}
    for name in known.formats:
        entry = next(entry for entry in known.profile.units if name in entry.formats)
        by_label[entry.evidence].append(get_format(name).short_name)
    for name, recipe in SCALED_RECIPES.items():
        codes = get_format(recipe.weight.format)
        if scaled := find_scaled_unit(known, (codes, codes), recipe.scale_format):
            by_label[scaled.evidence].append(name)
    return "; ".join(f"{label}: {', '.join(names)}" for label, names in by_label.items() if names)
