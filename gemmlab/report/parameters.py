"""A report's parameters: their schema, and the files that they come from."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, Field

from gemmlab.analysis.families import FAMILIES
from gemmlab.errors import InputError, choose, plain_name
from gemmlab.files.settings import (
    Count,
    FormatName,
    Record,
    Several,
    Whole,
    describe_error,
    read_nodes,
    read_record,
)
from gemmlab.report.own_keys import OwnKey

FORMAT_VERSION = 1
PATHS = ("tensors", "checkpoint", "captures", "recording", "bibliography")  # they name files
# The keys that the report uses itself, and no result depends on.
FOR_THE_REPORT = ("title", "authors", "abstract", "bibliography", "layout", "studies")


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise InputError("the list is empty")
    if repeated := [value for i, value in enumerate(values) if value in values[:i]]:
        raise InputError(f"{repeated[0]} is listed twice")
    return values


Family = Annotated[str, AfterValidator(lambda name: choose("input family", name, FAMILIES))]
Layout = Annotated[str, AfterValidator(lambda name: choose("layout", name, ("report", "paper")))]
Distinct = AfterValidator(_distinct)


class Parameters(Record):
    """Every key that a parameter file may set. params/defaults.yaml explains them."""

    title: str | None = None
    authors: Several[str] = ()
    abstract: str | None = None
    bibliography: str | None = None
    layout: Layout = "report"
    studies: Annotated[Several[str], Distinct] = ()
    formats: Annotated[Several[FormatName], Distinct] | None = None
    inputs: Annotated[Several[Family], Distinct] | None = None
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


def own_keys(path: Path) -> list[OwnKey]:
    """The file's keys that are not the report's. A notebook must have them."""
    known = {"format_version", *Parameters.model_fields}
    nodes = read_nodes(path).items()
    return [OwnKey(key, node, path) for key, node in nodes if plain_name(key) not in known]


def resolve(files: list[Path], overrides: dict[str, Any]) -> Parameters:
    """The report's own keys. Later files win, and `overrides` wins over them.

    A file's paths start at its own folder.
    """
    merged: dict[str, Any] = {}
    for path in files:
        others = [key.name for key in own_keys(path)]
        given = read_record(path, Parameters, FORMAT_VERSION, others).model_dump(exclude_unset=True)
        merged |= _anchored(given, path.parent)
    try:
        return Parameters.model_validate(merged | _anchored(overrides, Path.cwd()))
    except pydantic.ValidationError as error:
        raise InputError(describe_error(error, Parameters)[1]) from None


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    return with_paths(values, lambda name: str((folder / Path(name).expanduser()).absolute()))


def with_paths(
    values: dict[str, Any], change: Callable[[str], str], keys: Iterable[str] = PATHS
) -> dict[str, Any]:
    """The parameters, with `change` applied to each path that these keys hold."""
    return values | {
        key: list(map(change, value)) if isinstance(value, list | tuple) else change(value)
        for key in keys
        if (value := values.get(key))
    }
