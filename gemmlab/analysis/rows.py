"""What the tables of studies and analyses have in common."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import pandas as pd

from gemmlab.backends.choice import AnyDevice
from gemmlab.errors import InputError, NotModelledError, RefusedError
from gemmlab.evidence import Plan, weakest
from gemmlab.formats.records import fp8_pair, get_format
from gemmlab.ops.dispatch import DeviceLike, resolve

Devices = DeviceLike | Sequence[DeviceLike]


def as_devices(devices: Devices) -> list[AnyDevice]:
    many = isinstance(devices, Sequence) and not isinstance(devices, str)
    if many and not devices:
        raise InputError("the list of devices is empty: name at least one, such as 'h100'")
    return [resolve(device) for device in (devices if many else [devices])]  # type: ignore


def format_names(formats: Sequence[str] | str | None, devices: list[AnyDevice]) -> list[str]:
    """The formats by their full names; None means those of the first device."""
    chosen = [formats] if isinstance(formats, str) else formats
    return [get_format(name).name for name in (devices[0].formats if chosen is None else chosen)]


def device_formats(formats: Sequence[str] | str | None, device: AnyDevice) -> list[str]:
    """The full names of these formats of a device; None means all. e4m3 and e5m2 are its own."""
    chosen = []
    for name in format_names(formats, [device]):
        for pair in (fp8_pair(False), fp8_pair(True)):
            if name in pair and name not in device.formats:
                own = device.fp8_formats[pair.index(name)]
                name = own if own in device.formats else name
        if name not in device.formats:
            raise InputError(
                f"formats: {device.name} has no unit for {name}. "
                f"Choose from {', '.join(device.formats)}"
            )
        chosen.append(name)
    return list(dict.fromkeys(chosen))


def whole_numbers(values: Any, name: str, least: int = 1, most: int | None = None) -> list[int]:
    """One whole number or several, as a list."""
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not all(isinstance(value, Integral) and int(value) >= least for value in listed):
        raise InputError(f"{name} must be whole numbers from {least} up, not {values!r}")
    if most is not None and any(value > most for value in listed):
        raise InputError(f"{name} must be at most {most}, not {values!r}")
    return [int(value) for value in listed]


def whole_number(value: Any, name: str, least: int = 1) -> int:
    listed = whole_numbers(value, name, least)
    if len(listed) != 1:
        raise InputError(f"{name} must be one whole number, not {value!r}")
    return listed[0]


def as_list(values: Any) -> list[Any]:
    """Several values, or a lone one such as a name, as a list."""
    is_lone = isinstance(values, str | Mapping | os.PathLike) or not isinstance(values, Iterable)
    return [values] if is_lone else list(values)


def label(device: AnyDevice) -> str:
    return f"{device.name} ({'measured' if device.is_live else 'emulated'})"


def by_label(devices: Devices) -> dict[str, AnyDevice]:
    """The distinct devices. Different ones of one name are numbered."""
    found: dict[str, AnyDevice] = {}
    for device in as_devices(devices):
        if device not in found.values():
            twins = sum(other.name == device.name for other in found.values())
            found[label(device) + f" #{twins + 1}" * bool(twins)] = device
    return found


def evidence_columns(plan: Plan | None) -> dict[str, str]:
    if not plan:
        return {"unit_evidence": "", "library_evidence": ""}
    library = weakest(plan[stage]["evidence"] for stage in plan if stage != "unit")
    return {"unit_evidence": plan["unit"]["evidence"], "library_evidence": library}


class Rows:
    """Collects a table. What a device cannot run goes to the table's `attrs["not_run"]`."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._not_run: dict[tuple[str, str], None] = {}

    def add(self, device: AnyDevice, plan: Plan | None, **columns: Any) -> None:
        """Without a plan, the row holds nothing that the device computed, and has no labels."""
        self._rows.append({"device": label(device), **columns, **evidence_columns(plan)})

    @contextmanager
    def attempt(self, device: AnyDevice, what: str) -> Iterator[None]:
        try:
            yield
        except (RefusedError, NotModelledError):
            self.leave_out(device, what)

    def leave_out(self, device: AnyDevice, what: str) -> None:
        self._not_run[label(device), what] = None

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self._rows)
        table.attrs["not_run"] = list(self._not_run)
        return table
