"""Write a table for LaTeX's booktabs package."""

import re
from typing import Any

import pypandoc

_SYMBOLS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}",
    "*": "{*}", "×": r"$\times$", "−": "$-$", "–": "--", "∞": r"$\infty$", "ε": r"$\varepsilon$",
    "α": r"$\alpha$", "β": r"$\beta$", "≤": r"$\le$", "≥": r"$\ge$", "\n": " ",
} | {character: f"\\{character}" for character in "#$%&_{}"}  # fmt: skip
_LOWERED = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


def booktabs(table: dict[str, Any]) -> str:
    """A `table` environment, from the record that `notebook.table` makes."""
    header, sections = table["header"], table["sections"]
    lines = []
    for i, row in enumerate(table["rows"]):
        if sections and sections[i] not in sections[:i]:
            title = rf"\emph{{{_text(sections[i])}}}"
            lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{{title}}} \\")
        lines.append(_row(row))
    caption = f"{_caption(table['caption'])} {_text(table['evidence'])}".strip()
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\label{{tab:{table['name']}}}",
            rf"\begin{{tabular}}{{{''.join('r' if x else 'l' for x in table['numeric'])}}}",
            r"\toprule",
            _row(header),
            r"\midrule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )


def _row(cells: list[str]) -> str:
    return " & ".join(map(_text, cells)) + r" \\"


def _text(text: str) -> str:
    return _with_exponents("".join(_SYMBOLS.get(character, character) for character in text))


def _caption(markdown: str) -> str:
    reader = "markdown-raw_attribute-raw_html-raw_tex"
    options = ["--wrap=none", "--natbib"]
    text = " ".join(pypandoc.convert_text(markdown, "latex", reader, options).split())
    text = re.sub(r"\\cite[pt]\b", r"\\cite", text)
    for character in "×−∞εαβ≤≥":
        text = text.replace(character, rf"\ensuremath{{{_SYMBOLS[character].strip('$')}}}")
    return _with_exponents(text)


def _with_exponents(text: str) -> str:
    return re.sub("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", lambda raised: f"$^{{{raised[0].translate(_LOWERED)}}}$", text)
