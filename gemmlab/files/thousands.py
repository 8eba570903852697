"""Notice commas that group thousands in a YAML list, where they would separate items."""

import re
from itertools import pairwise
from pathlib import Path

import yaml

from gemmlab.errors import InputError, warn

_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_HOW = "write numbers without thousands separators, and a space after each comma between them"


def check_commas(node: yaml.SequenceNode, path: Path) -> None:
    """Refuse `[1,024]`, `[16,384]` and `[1,500, 2,500]`. Warn of `[64,256]`, which may be two.

    `[16,64,256]` is no grouped number, so it passes.
    """
    runs: list[list[yaml.Node]] = []  # items with nothing but a comma between them
    for item in node.value:
        if runs and item.start_mark.index == runs[-1][-1].end_mark.index + 1:
            runs[-1].append(item)
        else:
            runs.append([item])
    for run in runs:
        if len(run) < 2 or not all(isinstance(item, yaml.ScalarNode) for item in run):
            continue
        words = [item.value for item in run]
        text, where = ",".join(words), f"{path}, line {run[0].start_mark.line + 1}"
        is_grouped = _GROUPED.fullmatch(text)
        if (is_grouped and len(runs) > 1) or any(_is_one_number(*two) for two in pairwise(words)):
            raise InputError(f"{where}: {text} would be read as {len(run)} numbers: {_HOW}")
        if is_grouped:
            warn(f"{where}: {text} is read as {len(run)} numbers: {_HOW}")


def _is_one_number(first: str, second: str) -> bool:
    """Nobody writes 24 as 024, and a power of two does not come about by chance."""
    if not _GROUPED.fullmatch(f"{first},{second}"):
        return False
    return second.startswith("0") or int((first + second).replace(",", "")).bit_count() == 1
