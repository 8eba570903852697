"""Set a profile's evidence labels by what a recording bears out, or contradicts."""

import os
from collections.abc import Iterator
from pathlib import Path

from gemmlab.devices import registry
from gemmlab.devices.device import Device
from gemmlab.devices.schema import UnitEntry
from gemmlab.errors import InputError, NotModelledError, RefusedError
from gemmlab.evidence import ASSUMED, MATCHES_HARDWARE, PUBLISHED_MODEL
from gemmlab.formats.records import FLOAT32, TF32
from gemmlab.validation.black_box import run_case
from gemmlab.validation.designs import REGIMES, designed_cases
from gemmlab.validation.recording import SCALED, UNIT, Case, Recording, read_recording
from gemmlab.validation.verify import same_bits, was_declined

Verdicts = dict[tuple[str, str], bool]  # whether a format and an accumulator match


def with_evidence(device: Device, path: str | os.PathLike[str]) -> Device:
    """The device, with the label "matches hardware" on just what the recording bears out.

    That is a unit, for a format and an accumulator, if every short case of theirs matches and the
    accumulator itself was recorded in every regime; TF32's conversion with its unit; and the
    tensor-wise scaled epilogue if all its cases match. A schedule belongs to one shape, and stays
    assumed. What the recording contradicts loses that label.
    """
    recording, file = read_recording(path), Path(path).name
    require_evidence_for(device, recording, file)
    source = f"the recording {file}, on {recording.machine['title']}"

    def relabelled(matches: bool | None, label: str, prefix: str = "") -> dict[str, str]:
        if matches is None or matches == (label == MATCHES_HARDWARE):
            return {}
        new = (MATCHES_HARDWARE, source) if matches else (PUBLISHED_MODEL, f"differs from {source}")
        return dict(zip((f"{prefix}evidence", f"{prefix}source"), new, strict=True))

    verdicts, library = _unit_verdicts(recording, device), device.profile.library
    tf32 = verdicts.get((TF32.name, FLOAT32.name))
    library = library.model_copy(update=relabelled(tf32, library.tf32_evidence, "tf32_"))
    if scaled := library.scaled_mm:
        update = relabelled(
            _epilogue_verdict(recording, device), scaled.epilogue_evidence, "epilogue_"
        )
        library = library.model_copy(update={"scaled_mm": scaled.model_copy(update=update)})

    units: list[UnitEntry] = []
    contradicted = [formats for (formats, _), matches in verdicts.items() if not matches]
    for entry in device.profile.units:  # the first entry that fits is the one that was recorded
        if any(name in formats for name in entry.formats for formats in contradicted):
            entry = entry.model_copy(update={"recorded_pairs": ()})
        updates = {
            name: relabelled(verdicts.pop((name, entry.accumulator), None), entry.evidence)
            for name in entry.formats
            if not entry.scale_format
        }
        units += _split(entry, {name: update for name, update in updates.items() if update})
    profile = device.profile.model_copy(update={"units": tuple(units), "library": library})
    return Device(profile, device.has_library, device.engine)


def require_evidence_for(device: Device, recording: Recording, file: str) -> None:
    machine = recording.machine
    if machine["is_hardware"] is not True:
        raise InputError(f"{file} was recorded from an emulation, so it is no evidence")
    if machine["architecture"] == "cpu" and device.profile.architecture.lower() not in ("", "cpu"):
        raise InputError(f"{file} was recorded on a CPU, so it is no evidence for {device.name}")
    registry.require_architecture(device, machine["architecture"], f"{file}'s {machine['title']}")


def _split(entry: UnitEntry, updates: dict[str, dict[str, str]]) -> Iterator[UnitEntry]:
    """The relabelled formats, and behind them the entry, if anything is left to it."""
    names = tuple(updates)
    # A pair of two formats is never recorded whole, so it must not gain from either's label.
    groups = [(name,) for name in names] if entry.evidence == ASSUMED or not names else [names]
    # A recording cannot tell which instruction the library used, so it speaks for the first.
    first = entry.instructions[:1]
    for group in groups:
        yield entry.model_copy(update={"formats": group, "instructions": first} | updates[group[0]])
    if groups != [entry.formats] or first != entry.instructions:
        yield entry


def _unit_verdicts(recording: Recording, device: Device) -> Verdicts:
    agreed: dict[tuple[str, str], int] = {}
    failed: Verdicts = {}
    for case in (case for case in recording.cases if case.group == UNIT):
        wide = "float64" if case.format == "float64" else "float32"
        key = case.format, "float16" if case.options.float16_accumulation else wide
        if (matches := _matches(case, device)) is False:
            failed[key] = False
        elif matches and case.options.out_dtype == key[1]:
            agreed[key] = agreed.get(key, 0) + 1
    return {key: True for key, count in agreed.items() if count >= len(REGIMES)} | failed


def _epilogue_verdict(recording: Recording, device: Device) -> bool | None:
    """None unless it is contradicted, or every case that the profile runs was recorded."""
    found = [_matches(case, device) for case in recording.cases if case.group == SCALED]
    if False in found:
        return False
    refused = (
        case
        for case in designed_cases([], device.fp8_formats)
        if case.group == SCALED and case.title in recording.skipped
    )
    is_whole = len(found) > 1 and all(found) and all(_matches(c, device) is None for c in refused)
    return is_whole or None


def _matches(case: Case, device: Device) -> bool | None:
    """None if the profile does not run the case, or the GPU ran it on another unit."""
    try:
        values = run_case(case, device)
    except (RefusedError, NotModelledError):
        return None
    if "output" not in case.tensors:
        return False
    if same_bits(values, case.tensors["output"]).all():
        return True
    return None if was_declined(case, values) else False
