"""Write the tables and figures, and typeset the PDF with pandoc and Typst.

Markdown goes through pandoc. Everything else, such as titles and table cells, reaches Typst as JSON
and so stays text.
"""

import base64
import json
import shutil
from pathlib import Path
from typing import Any

import typst

from gemmlab.errors import ReportError, first_line
from gemmlab.report.bibliography import Entries, to_bibtex
from gemmlab.report.chapters import Block, Chapter
from gemmlab.report.fonts import missing_characters
from gemmlab.report.markdown import Converter

_TEMPLATE = Path(__file__).with_name("template.typ")


def write_attachments(chapters: list[Chapter], folder: Path) -> None:
    """tables/*.csv and figures/*.pdf."""
    for name in ("tables", "figures"):
        (folder / name).mkdir()
    for block in (block for chapter in chapters for block in chapter.blocks):
        if "csv" in block.payload:
            path, content = f"tables/{block.payload['name']}.csv", block.payload["csv"].encode()
        elif "pdf" in block.payload:
            path, content = _figure_path(block), base64.b64decode(block.payload["pdf"])
        else:
            continue
        if (folder / path).exists():
            raise ReportError(f"{block.place}: another output is already saved as {path}")
        (folder / path).write_bytes(content)


def typeset(
    front: dict[str, Any],
    body: list[Chapter],
    appendices: list[Chapter],
    references: str,
    bibliography: Entries,
    folder: Path,
) -> list[str]:
    """report.pdf in `folder`, which already holds the figures. Returns any warnings."""
    tables: list[dict[str, Any]] = []
    findings: list[str] = []
    converter = Converter(bibliography)

    def chapter_source(chapter: Chapter) -> str:
        label, parts = f"chapter-{len(labels)}", []
        labels.append(label)
        answers = []
        for block in chapter.blocks:
            if block.kind == "data":
                continue
            markdown = block.payload["caption" if "caption" in block.payload else "markdown"]
            content = converter.to_typst(markdown, block.place)
            if block.kind in ("finding", "skip"):
                answers.append(content)
            if block.kind in ("table", "figure"):
                record = {k: v for k, v in block.payload.items() if k not in ("csv", "pdf")}
                converter.labels.append(f"{block.kind[:3]}-{record['name']}")
                tables.append(record | {"path": _figure_path(block)})
                content = f"#report-{block.kind}(data.floats.at({len(tables) - 1}))[{content}]"
            parts.append(f"#finding[{content}]" if block.kind == "finding" else content)
        if answers:
            findings.append(f"#summary-entry(<{label}>)[{'#parbreak()'.join(answers)}]")
        return "\n\n".join([*parts, f"#metadata(none) <{label}>"])

    labels: list[str] = []
    main, extra = ([chapter_source(chapter) for chapter in group] for group in (body, appendices))
    source = [
        '#import "template.typ": *',
        '#let data = json("data.json")',
        "#show: report.with(data.front)",
        "#summary[\n" + "\n".join(findings) + "\n]",
        *main,
        "#show: appendices" if extra else "",
        *extra,
        f"#references[{converter.to_typst(references, 'references.md')}]" if references else "",
        '#cited("references.bib")' if converter.cited else "",
    ]
    converter.require_links()
    warnings = converter.warnings
    work = [folder / name for name in ("main.typ", "data.json", "template.typ", "references.bib")]
    work[3].write_text(to_bibtex(bibliography, converter.cited), encoding="utf-8")
    work[0].write_text("\n\n".join(source), encoding="utf-8")
    work[1].write_text(json.dumps({"front": front, "floats": tables}), encoding="utf-8")
    shutil.copyfile(_TEMPLATE, work[2])
    try:
        pdf = typst.compile(str(work[0]), root=str(folder), ignore_system_fonts=True)
    except typst.TypstError as error:
        raise ReportError(f"Typst could not typeset the report: {first_line(error)}") from None
    assert isinstance(pdf, bytes)
    (folder / "report.pdf").write_bytes(pdf)
    missing = missing_characters("".join(source) + json.dumps([front, tables], ensure_ascii=False))
    for path in work:
        path.unlink()
    listed = ", ".join(f"{character} (U+{ord(character):04X})" for character in missing[:10])
    more = f" and {len(missing) - 10} more" * (len(missing) > 10)
    warnings += [f"no font of the report has {listed}{more}: each shows as a box"] * bool(missing)
    return warnings


def _figure_path(block: Block) -> str:
    return f"figures/{block.payload['name']}.pdf"
