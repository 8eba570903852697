"""The line of a caption that names the evidence. It says only what the rows prove."""

from typing import NamedTuple

import pandas as pd

from gemmlab.errors import InputError, warn
from gemmlab.evidence import EXACT, MEANINGS, MEASURED
from gemmlab.notebook.frames import flat
from gemmlab.notebook.wording import join

_LABELS = ["unit_evidence", "library_evidence"]
_NOT_STATED = "not stated"
_NO_DEVICE = "exact arithmetic; no device takes part."


class Statement(NamedTuple):
    """The line, and the devices that it names."""

    text: str
    devices: list[str]


def evidence_rows(evidence: object, shown: pd.DataFrame | None = None) -> pd.DataFrame | None:
    """The `evidence` argument as a table. Without one, the rows shown serve if they have labels."""
    if evidence is None:
        return shown if shown is not None and _LABELS[0] in shown else None
    if isinstance(evidence, str) and evidence == EXACT:
        return pd.DataFrame([dict.fromkeys(_LABELS, EXACT)])
    if not isinstance(evidence, pd.DataFrame | pd.Series):
        raise InputError(
            f"evidence must be the table that the numbers came from, or {EXACT!r} if no device "
            f"takes part; got {evidence!r:.60}"
        )
    return flat(evidence)


def state_evidence(rows: pd.DataFrame | None, name: str) -> Statement:
    """What the rows' labels amount to. Rows without labels get a warning that names the output."""
    if rows is None:
        return Statement("", [])
    weakest = list(rows.get("evidence", ()))  # as in emulate's log
    if _LABELS[0] not in rows and weakest and set(weakest) <= set(MEANINGS):
        return Statement(f"Evidence, by the weakest stage: {join(weakest, 'or')}.", [])
    if _LABELS[0] in rows and len(rows) and (rows[_LABELS[0]] == "").all():
        return Statement("", [])  # every call was refused, so there is no result to label
    rows = _with_labels(rows)
    if rows.empty or (rows[_LABELS] == _NOT_STATED).any(axis=None):
        warn(
            f"the evidence for {name} is not stated: pass as evidence= the table that its numbers "
            f"came from, with its columns {' and '.join(_LABELS)}, or {EXACT!r} if no device "
            "takes part"
        )
    if (rows[_LABELS] == _NOT_STATED).all(axis=None):
        return Statement(f"Evidence: {_NOT_STATED}.", [])

    sharing: dict[str, list[str]] = {}  # the devices of which the same is said
    rows = rows.assign(device=rows.device.mask(rows.unit_evidence == EXACT, ""))
    for (device, _), own in rows.groupby(["device", rows.unit_evidence == EXACT], sort=False):
        is_emulated = own.unit_evidence.isin(MEANINGS.keys() - {MEASURED}).all()
        suffix = " (emulated)" if device and is_emulated and "(" not in device else ""
        sharing.setdefault(_about_one_device(own), []).append(device + suffix)
    named = [device for device in rows.device.unique() if device]
    if len(sharing) == 1 and not named:
        return Statement(f"Evidence: {next(iter(sharing))}", [])
    sentences = (f"{_named_together(devices)}: {said}" for said, devices in sharing.items())
    return Statement(f"Evidence for {' For '.join(sentences)}", named)


def _with_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """A device, a format and two labels for each row that holds a result."""
    known = rows.reindex(columns=["device", "format", *_LABELS]).astype(object)
    known = known[known.unit_evidence != ""]  # a device that refused the call has no result
    for column in _LABELS:
        known[column] = known[column].where(known[column].isin([*MEANINGS, EXACT]), _NOT_STATED)
    return known.fillna("").astype(str).reset_index(drop=True)


def _about_one_device(rows: pd.DataFrame) -> str:
    for label, said in [
        (MEASURED, "every stage measured."),
        (EXACT, _NO_DEVICE),
        (_NOT_STATED, f"{_NOT_STATED}."),
    ]:
        if (rows[_LABELS] == label).all(axis=None):
            return said
    formats = rows.groupby("unit_evidence", sort=False)["format"]
    if len(formats) == 1:
        units = rows["unit_evidence"].iloc[0]
    elif rows.groupby("format")["unit_evidence"].nunique().max() > 1 or "" in set(rows["format"]):
        units = f"{join(rows['unit_evidence'], 'or')}, as the saved rows say"
    else:
        units = ", ".join(f"{label} ({join(names)})" for label, names in formats)
    return f"unit: {units}; schedule and epilogue: {join(rows['library_evidence'], 'or')}."


def _named_together(devices: list[str]) -> str:
    suffix = " (emulated)"
    if all(device.endswith(suffix) and device.count("(") == 1 for device in devices):
        return join(device.removesuffix(suffix) for device in devices) + suffix
    return join(device or "the other rows" for device in devices)
