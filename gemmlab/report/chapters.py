"""Reduce an executed notebook to the blocks that the report prints."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gemmlab.notebook.outputs import METADATA, MIME
from gemmlab.notebook.wording import literal

HIDDEN_TAG, SUMMARY_TAG = "notebook-only", "summary"


@dataclass(frozen=True)
class Block:
    kind: str  # text, finding, skip, table, figure or data
    place: str
    payload: dict[str, Any]
    is_summary: bool = False  # its cell has the tag, so a report shows it on the opening page


@dataclass
class Chapter:
    name: str
    blocks: list[Block] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def markdown_cells(name: str, notebook: Any) -> Iterator[tuple[str, str]]:
    """The place and the text of each Markdown cell that a report would print."""
    for number, cell in enumerate(notebook.cells, 1):
        if cell.cell_type == "markdown" and HIDDEN_TAG not in cell.metadata.get("tags", ()):
            yield f"{name}.ipynb, cell {number}", cell.source


def read_chapter(name: str, executed: Any) -> Chapter:
    chapter = Chapter(name)
    cells = [c for c in executed.cells if "injected-parameters" not in c.metadata.get("tags", ())]
    if not any(c.cell_type == "markdown" and re.search(r"^# |^=+$", c.source, re.M) for c in cells):
        chapter.blocks.append(Block("text", f"{name}.ipynb", {"markdown": f"# {literal(name)}"}))
    for number, cell in enumerate(cells, 1):
        place = f"{name}.ipynb, cell {number}"
        if HIDDEN_TAG in cell.metadata.get("tags", ()):
            continue
        if cell.cell_type == "markdown":
            chapter.blocks.append(Block("text", place, {"markdown": cell.source}))
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if MIME in data:
                kind = data[MIME]["kind"]
                if kind != "caption":
                    is_summary = SUMMARY_TAG in cell.metadata.get("tags", ())
                    chapter.blocks.append(Block(kind, place, output.metadata[METADATA], is_summary))
                if kind == "skip":
                    return chapter
            elif "text/markdown" in data:
                chapter.blocks.append(Block("text", place, {"markdown": data["text/markdown"]}))
            elif any(kind.startswith("image/") or kind == "text/html" for kind in data):
                chapter.warnings.append(
                    f"{place}: an output is left out of the report; "
                    "show it with notebook.figure or notebook.table"
                )
            elif output.get("name") == "stderr":
                lines = [line for line in output.text.splitlines() if "Warning" in line]
                lines = [line for line in lines if "TqdmWarning" not in line]  # it lacks widgets
                chapter.warnings += [f"{place}: {line.partition('Warning: ')[2]}" for line in lines]
    return chapter
