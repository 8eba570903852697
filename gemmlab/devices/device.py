"""An emulated device: a profile, and the choice of a unit for a call."""

import hashlib
from dataclasses import dataclass

from gemmlab.devices.schema import Profile, UnitEntry
from gemmlab.errors import NotModelledError, RefusedError, choose
from gemmlab.formats.records import E4M3, E4M3FNUZ, FORMATS, Format, fp8_pair
from gemmlab.units.rules import fma


@dataclass(frozen=True, repr=False)
class Device:
    """An accelerator that gemmlab emulates. Get one from `gl.device`."""

    profile: Profile
    is_live = False

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def title(self) -> str:
        return self.profile.title

    @property
    def formats(self) -> tuple[str, ...]:
        """The operand formats that it multiplies, widest first."""
        taken = {name for entry in self.profile.units for name in entry.formats}
        return tuple(name for name in FORMATS if name in taken)

    @property
    def sha256(self) -> str:
        """A hash of the profile's content, whatever the layout of its file."""
        return hashlib.sha256(self.profile.model_dump_json().encode()).hexdigest()

    @property
    def recipes(self) -> tuple[str, ...]:
        """The scaling recipes that its library's scaled matmul takes."""
        scaled = self.profile.library.scaled_mm
        return tuple(
            dict.fromkeys(r for call in scaled.calls for r in call.recipes) if scaled else ()
        )

    @property
    def fp8_formats(self) -> tuple[str, str]:
        """Its e4m3 and e5m2; the OCP pair if it has both kinds or neither."""
        return fp8_pair(E4M3FNUZ.name in self.formats and E4M3.name not in self.formats)

    @property
    def modes(self) -> tuple[str, ...]:
        """The compute modes of its library, beside "native"."""
        return tuple(dict.fromkeys(mode.name for mode in self.profile.library.modes))

    def __repr__(self) -> str:
        return f"<emulated {self.title} ({self.name}): {', '.join(self.formats)}>"


def find_unit(
    device: Device, formats: tuple[Format, Format], accumulator: Format, instruction: str | None
) -> UnitEntry:
    """The profile's entry for these operand formats, accumulator and instruction."""
    for fmt in formats:
        _require_format(device, fmt)
    names = " times ".join(dict.fromkeys(fmt.name for fmt in formats))
    entries = [e for e in _taking(device, formats) if e.scale_format is None]
    if not entries:
        raise RefusedError(f"{device.name} has no unit for {names}: pass dtype= to cast both")
    if instruction is not None:
        offered = dict.fromkeys(name for entry in entries for name in entry.instructions)
        instruction = choose(f"{device.name} {names} instruction", instruction, offered)
        entries = [entry for entry in entries if instruction in entry.instructions]
    for entry in entries:
        if entry.accumulator == accumulator.name:
            return entry
    raise RefusedError(
        f"{device.name} cannot accumulate {names} in {accumulator.name}. "
        f"Choose from {', '.join(dict.fromkeys(entry.accumulator for entry in entries))}"
    )


def find_scaled_unit(
    device: Device, formats: tuple[Format, Format], scales: Format
) -> UnitEntry | None:
    """The entry that applies block scales of this format itself, if the chip has one."""
    return next((e for e in _taking(device, formats) if e.scale_format == scales.name), None)


def scalar_unit(device: Device, fmt: Format, accumulator: Format) -> UnitEntry:
    """What adds and scales outside the matrix unit: IEEE 754, unless the whole chip flushes."""
    _require_format(device, fmt)
    if any(entry.unit.flushes for entry in device.profile.units):
        return find_unit(device, (fmt, fmt), accumulator, None)
    return UnitEntry(
        formats=(fmt.name,),
        accumulator="float64" if fmt.bits == 64 else "float32",
        instructions=("fma",),
        rule=fma.RULE.name,
        source="IEEE 754 arithmetic outside the matrix unit",
    )


def _require_format(device: Device, fmt: Format) -> None:
    if fmt.name not in device.formats:
        # Libraries run 16- and 32-bit types without a matrix unit, in ways not modelled here.
        error = RefusedError if fmt.bits <= 8 else NotModelledError
        raise error(
            f"{device.name} has no unit for {fmt.name}. Choose from {', '.join(device.formats)}"
        )


def _taking(device: Device, formats: tuple[Format, Format]) -> list[UnitEntry]:
    return [e for e in device.profile.units if all(fmt.name in e.formats for fmt in formats)]
