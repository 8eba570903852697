"""The keys of a parameter file that are a notebook's own, not the report's.

No schema gives their types, so each value is read as the kind that the notebook gives it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gemmlab.errors import InputError, plain_name, prefixed, unknown_name
from gemmlab.program.schedule import get_schedule
from gemmlab.report.notebooks import Notebook

SET_BY_FLAGS = {
    "device": "--device",
    "devices": "--device",
    "compared": "--device",
    "live": "--live",
}

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}
_ANSWERS = {"yes": True, "no": False, "on": True, "off": False}


@dataclass(frozen=True)
class OwnKey:
    """A line of a parameter file whose key the report does not know."""

    name: str
    node: yaml.Node
    path: Path

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.node.start_mark.line + 1}"


def read_own_keys(
    keys: Iterable[OwnKey], notebooks: list[Notebook], report_keys: Iterable[str]
) -> dict[str, Any]:
    """The values, by the names that the notebooks give them. A later key wins."""
    examples = {
        name: example
        for notebook in reversed(notebooks)
        for name, example in notebook.parameters.items()
        if name not in SET_BY_FLAGS
    }
    values = {}
    for key in keys:
        if flag := SET_BY_FLAGS.get(plain_name(key.name)):
            raise InputError(f"{key.place}: {key.name} is not set in a file: use {flag}")
        alike = [name for name in examples if plain_name(name) == plain_name(key.name)]
        if not alike:
            if plain_name(key.name) == "engine":
                raise InputError(f"{key.place}: engine is not set in a file: use --engine")
            known = dict.fromkeys([*report_keys, *examples])
            raise InputError(f"{key.place}: {unknown_name('key', key.name, known)}")
        name = key.name if key.name in alike else alike[0]
        values[name] = _value(key.node, examples[name], key)
        if name == "schedule" and isinstance(values[name], dict) and examples[name] is None:
            with prefixed(key.place):
                get_schedule(values[name])  # an impossible one stops the run before any notebook
    return values


def _value(node: yaml.Node, example: Any, key: OwnKey) -> Any:
    if isinstance(node, yaml.MappingNode):
        examples = example if isinstance(example, dict) else {}
        return {
            name.value: _value(value, examples.get(name.value), key) for name, value in node.value
        }
    is_list = isinstance(example, list | tuple)
    element = (example[0] if len({type(x) for x in example}) == 1 else None) if is_list else example
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, element, key) for item in node.value]
    if node.tag.endswith(":null"):
        return None
    assert isinstance(node, yaml.ScalarNode)
    value = _scalar(node, element, key)
    return [value] if is_list else value


def _scalar(node: yaml.ScalarNode, example: Any, key: OwnKey) -> Any:
    text = node.value.strip()
    wants_number = isinstance(example, int | float)  # or true or false
    if isinstance(example, str) or (node.style and not wants_number):
        return text
    booleans = _BOOLEANS | _ANSWERS if isinstance(example, bool) else _BOOLEANS
    if text.lower() in booleans and (isinstance(example, bool) or not wants_number):
        return booleans[text.lower()]
    if _NUMBER.fullmatch(text) and not isinstance(example, bool):
        if text.lstrip("+-").isdecimal():
            return int(text)
        if isinstance(example, int) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise InputError(f"{key.place}: write {key.name} without thousands separators")
        number = float(text)
        is_whole = number.is_integer() and not isinstance(example, float)
        return int(number) if is_whole and (wants_number or "." not in text) else number
    if wants_number:
        kind = "true or false" if isinstance(example, bool) else "a number"
        raise InputError(
            f"{key.place}: {key.name} must be {kind}, as in its notebook, not {text!r}"
        )
    return text
