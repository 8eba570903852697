"""A report's parameters: their schema, and the files that they come from."""

from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, Field

from gemmlab.analysis.families import FAMILIES
from gemmlab.errors import InputError, choose
from gemmlab.files.settings import (
    Count,
    FormatName,
    Record,
    Several,
    Whole,
    describe_error,
    read_record,
)

FORMAT_VERSION = 1
PATHS = ("tensors", "checkpoint", "captures", "recording")  # the keys that name files
FOR_THE_REPORT = ("title", "authors", "studies")  # the keys that no result depends on


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise InputError("the list is empty")
    if repeated := [value for i, value in enumerate(values) if value in values[:i]]:
        raise InputError(f"{repeated[0]} is listed twice")
    return values


Family = Annotated[str, AfterValidator(lambda name: choose("input family", name, FAMILIES))]
Distinct = AfterValidator(_distinct)


class Parameters(Record):
    """Every key that a parameter file may set. params/defaults.yaml explains them."""

    title: str | None = None
    authors: Several[str] = ()
    studies: Annotated[Several[str], Distinct] = ()
    formats: Annotated[Several[FormatName], Distinct] | None = None
    inputs: Annotated[Several[Family], Distinct] = tuple(FAMILIES)
    seeds: Annotated[Several[Annotated[Whole, Field(ge=0)]], Distinct] = (0,)
    tolerance_seeds: Annotated[Whole, Field(ge=5)] = 100
    size: Count = 32
    lengths: Annotated[Several[Count], Distinct] = (4096,)
    length: Count = 4096
    batches: Annotated[Several[Count], Distinct] = (1024,)
    splits: Annotated[Several[Count], Distinct] = (1,)
    split_length: Count = 4096
    sample_work: Annotated[float, Field(ge=1)] | None = None
    tensors: Several[str] | None = None
    operands: dict[str, str] | None = None
    checkpoint: str | None = None
    layer: str | None = None
    gptq_version: Annotated[Whole, Field(ge=1, le=2)] | None = None
    wrap_zeros: bool | None = None
    captures: str | None = None
    recording: str | None = None


def presets(folder: Path) -> list[str]:
    return sorted(path.stem for path in (folder / "presets").glob("*.yaml"))


def resolve(files: list[Path], overrides: dict[str, Any]) -> Parameters:
    """Later files win, and `overrides` wins over them. A file's paths start at its own folder."""
    merged: dict[str, Any] = {}
    for path in files:
        given = read_record(path, Parameters, FORMAT_VERSION).model_dump(exclude_unset=True)
        merged |= _anchored(given, path.parent)
    try:
        return Parameters.model_validate(merged | _anchored(overrides, Path.cwd()))
    except pydantic.ValidationError as error:
        raise InputError(describe_error(error, Parameters)[1]) from None


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    def absolute(name: str) -> str:
        return str((folder / Path(name).expanduser()).absolute())

    anchored = dict(values)
    if values.get("tensors"):
        anchored["tensors"] = [absolute(name) for name in values["tensors"]]
    for key in PATHS[1:]:
        if values.get(key):
            anchored[key] = absolute(values[key])
    return anchored
