"""Convert Markdown to Typst with pandoc, and keep track of its citations, labels and links."""

import difflib
import os
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import pypandoc

from gemmlab.errors import InputError, ReportError, unknown_name
from gemmlab.notebook.wording import literal
from gemmlab.report.chapters import markdown_cells
from gemmlab.report.notebooks import Notebook

_FILTER = Path(__file__).with_name("markdown.lua")
# By default raw Typst is executed, and `<tag>` and `\command` vanish.
_READER = (
    "markdown-citations-raw_attribute-raw_html-raw_tex-auto_identifiers-implicit_figures"
    "+lists_without_preceding_blankline"
)
_LATEX = re.compile(r"\\[A-Za-z]+\*?\s*[{\[]")
_MOST_KEYS_NAMED = 10


@dataclass
class Converter:
    """Converts the pieces of one document. `keys` are those of its bibliography."""

    keys: Collection[str]
    cited: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # each target, and where it is linked to
    warnings: list[str] = field(default_factory=list)

    def to_typst(self, markdown: str, place: str) -> str:
        """`place` names the text's notebook and cell in any message."""
        reader = _READER + "+citations" + ("+raw_tex" if _LATEX.search(markdown) else "")
        options = ["-f", reader, "-t", "typst", "--wrap=none", "--fail-if-warnings"]
        keys = "\n".join(key for key in self.keys if key in markdown)
        done = subprocess.run(
            [pypandoc.get_pandoc_path(), *options, f"--lua-filter={_FILTER}"],
            input=markdown,
            env=os.environ | {"GEMMLAB_READER": _READER, "GEMMLAB_KEYS": keys},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        if done.returncode:
            cause = " ".join(line for line in done.stderr.splitlines() if "\t" not in line)
            raise ReportError(f"{place}: pandoc cannot convert the text: {' '.join(cause.split())}")
        for line in done.stderr.splitlines():
            kind, _, text = line.partition("\t")
            self._note(kind, text, place)
        return done.stdout

    def require_links(self) -> None:
        """Refuse a link to a table, figure or equation that the document does not have."""
        for target, place in self.links.items():
            if target not in self.labels:
                raise ReportError(f"{place}: {unknown_name('link', target, self.labels)}")

    def _note(self, kind: str, text: str, place: str) -> None:
        if kind == "citation":
            if text not in self.keys:
                nearest = difflib.get_close_matches(text, self.keys, _MOST_KEYS_NAMED, 0)
                error = unknown_name("citation", text, nearest)
                raise InputError(f"{place}: {error}, or add it to a `bibliography` file")
            self.cited.append(text)
        elif kind == "label":
            if text in self.labels:
                raise InputError(f"{place}: the label {text.removeprefix('eq-')} is used twice")
            self.labels.append(text)
        elif kind == "link":
            self.links.setdefault(text, place)
        elif kind == "environment":
            raise InputError(
                f"{place}: LaTeX's environment {text} is not typeset. Use Markdown, put "
                "mathematics between $$, or choose from equation, align, gather and multline"
            )
        elif kind == "unclosed":
            raise InputError(f"{place}: {text} has no \\end that matches it")
        elif kind == "command":
            self.warnings.append(f"{place}: LaTeX's \\{text} is printed as it is; use Markdown")
        elif kind == "image":
            self.warnings.append(
                f"{place}: the image {text} is left out of the report; draw it with notebook.figure"
            )


def text_with_citations(text: str) -> str:
    """Markdown that shows the text as it is, but for its blank lines and any [@key]."""
    pieces = re.split(r"(\[@[^\]]+\]|\s+)", text.strip())
    return "".join(
        re.sub(r"[ \t]+", " ", piece) if i % 2 else literal(piece) for i, piece in enumerate(pieces)
    )


def check_markdown(notebooks: list[Notebook], abstract: str | None, keys: Collection[str]) -> None:
    """Refuse an unknown citation or LaTeX that cannot be typeset, before any notebook runs."""
    converter = Converter(keys)
    if abstract:
        converter.to_typst(text_with_citations(abstract), "the abstract")
    for notebook in notebooks:
        for place, source in markdown_cells(notebook.name, notebook.content):
            if "@" in source or _LATEX.search(source):
                converter.to_typst(source, place)
