"""Write the tables and figures, and typeset the PDF with Typst.

Markdown goes through pandoc. Everything else, such as titles and table cells, reaches Typst as
strings and so stays text.
"""

import base64
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import typst

from gemmlab.errors import ReportError, first_line
from gemmlab.files.text import read_text
from gemmlab.notebook.wording import join
from gemmlab.report import front
from gemmlab.report.bibliography import to_bibtex
from gemmlab.report.chapters import Block, Chapter
from gemmlab.report.contents import APPENDICES
from gemmlab.report.fonts import missing_characters
from gemmlab.report.job import Job
from gemmlab.report.latex import booktabs
from gemmlab.report.markdown import Converter, text_with_citations

_TEMPLATE = Path(__file__).with_name("template.typ")
_FINDINGS_OF_A_PAGE = 6  # fewer share their page with the first chapter
_ROWS_THAT_FLOAT = range(8, 25)  # a shorter table leaves a small gap, and a longer one is broken
_PRINTED = ("name", "evidence", "sections", "header", "rows", "numeric")


def write_attachments(chapters: list[Chapter], folder: Path) -> None:
    """tables/*.csv, tables/*.tex for those that are printed, and figures/*.pdf."""
    for part in ("tables", "figures"):
        (folder / part).mkdir()
    for block in (block for chapter in chapters for block in chapter.blocks):
        files: dict[str, bytes] = {}
        name = block.payload.get("name", "")
        if block.kind in ("table", "data"):
            files[f"tables/{name}.csv"] = block.payload["csv"].encode()
        if block.kind == "table":
            files[f"tables/{name}.tex"] = booktabs(block.payload).encode()
        if block.kind == "figure":
            files[f"figures/{name}.pdf"] = base64.b64decode(block.payload["pdf"])
        for path, content in files.items():
            if (folder / path).exists():
                raise ReportError(f"{block.place}: another output is already saved as {path}")
            (folder / path).write_bytes(content)


def typeset(job: Job, manifest: dict[str, Any], chapters: list[Chapter], folder: Path) -> list[str]:
    """report.typ and report.pdf in `folder`, which holds the figures. Returns any warnings."""
    converter = Converter(job.bibliography)
    abstract = "none"
    if text := job.parameters.abstract:
        abstract = f"[{converter.to_typst(text_with_citations(text), 'the abstract')}]"
    layout = job.parameters.layout
    parts = [f"#show: {layout}.with({_value(front.title_page(job, manifest))}, {abstract})"]
    if layout == "paper":
        blocks = (block for chapter in chapters for block in chapter.blocks)
        parts += [_source(block, converter) for block in blocks]
        parts.append(converter.to_typst(front.method_note(job, manifest), "the note on method"))
    else:
        parts += _report_body(chapters, converter)
        if job.references.is_file():
            listed = converter.to_typst(read_text(job.references), job.references.name)
            parts.append(f"#references[{listed}]")
    if converter.cited:
        parts.append(f"#cited({_value(to_bibtex(job.bibliography, converter.cited))})")
    converter.require_links()

    source, file = "\n\n".join(filter(None, parts)) + "\n", folder / "report.typ"
    file.write_text(f"{read_text(_TEMPLATE)}\n{source}", encoding="utf-8")
    try:
        pdf = typst.compile(str(file), root=str(folder), ignore_system_fonts=True)
    except typst.TypstError as error:
        raise ReportError(f"Typst could not typeset the report: {first_line(error)}") from None
    assert isinstance(pdf, bytes)
    (folder / "report.pdf").write_bytes(pdf)
    if missing := missing_characters(source):
        listed = ", ".join(f"{character} (U+{ord(character):04X})" for character in missing[:10])
        more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
        converter.warnings.append(f"no font of the report has {listed}{more}: each shows as a box")
    return converter.warnings


def _report_body(chapters: list[Chapter], converter: Converter) -> list[str]:
    """The summary page, the chapters and the appendices."""
    overview: list[str] = []
    findings: list[str] = []
    body: list[str] = []
    appendices: list[str] = []
    for number, chapter in enumerate(chapters):
        answers = []
        parts = appendices if chapter.name in APPENDICES else body
        overview += [_source(block, converter) for block in chapter.blocks if block.is_summary]
        printed = [b for b in chapter.blocks if not b.is_summary and b.kind != "data"]
        for floats, blocks in groupby(printed, _floats):
            if floats:
                _add_floats(list(blocks), parts, converter)
                continue
            for block in blocks:
                parts.append(_source(block, converter))
                if block.kind in ("finding", "skip"):
                    answers.append(converter.to_typst(block.payload["markdown"], block.place))
        parts.append(f"#metadata(none) <chapter-{number}>")
        if answers:
            findings.append(f"#summary-entry(<chapter-{number}>)[{''.join(answers)}]")
    summary = "\n\n".join(["#summary[", *overview, *findings, "]"]) if overview or findings else ""
    if len(findings) >= _FINDINGS_OF_A_PAGE:
        summary += "\n#pagebreak(weak: true)"
    return [summary, *body, "#show: appendices" if appendices else "", *appendices]


def _floats(block: Block) -> bool:
    """Whether it goes to the top or the bottom of a page, so that no page is left half empty."""
    if block.kind == "table":
        return len(block.payload["rows"]) in _ROWS_THAT_FLOAT
    return block.kind == "figure" and block.payload["is_tall"]


def _add_floats(blocks: list[Block], parts: list[str], converter: Converter) -> None:
    """The figures and tables, and where they stood, a sentence that points to them."""
    targets = (f"#ref(<{block.kind[:3]}-{block.payload['name']}>)" for block in blocks)
    follows_prose = parts and parts[-1].endswith(".\n")
    parts.append(f"{parts.pop() if follows_prose else ''}See {join(targets)};.")
    parts += [_source(block, converter, floats=True) for block in blocks]


def _source(block: Block, converter: Converter, *, floats: bool = False) -> str:
    if block.kind == "data":
        return ""
    if block.kind not in ("table", "figure"):
        text = converter.to_typst(block.payload["markdown"], block.place)
        return f"#finding[{text}]" if block.kind == "finding" else text
    converter.labels.append(f"{block.kind[:3]}-{block.payload['name']}")
    caption = converter.to_typst(block.payload["caption"], block.place).strip()
    record = {key: value for key, value in block.payload.items() if key in _PRINTED}
    record["floats"] = floats
    return f"#report-{block.kind}({_value(record)})[{caption}]"


def _value(value: Any) -> str:
    """Text, truth values, lists and dicts in Typst's own syntax."""
    if isinstance(value, dict):
        return "(\n" + "".join(f"  {key}: {_value(item)},\n" for key, item in value.items()) + ")"
    if isinstance(value, list | tuple):
        gap = "\n    " if value and isinstance(value[0], list | tuple) else " "
        return f"({gap.join(f'{_value(item)},' for item in value)})"
    if isinstance(value, bool):
        return str(value).lower()
    escaped = re.sub(r'["\\]', r"\\\g<0>", str(value))
    return '"' + re.sub(r"[\x00-\x09\x0b-\x1f]", " ", escaped) + '"'
