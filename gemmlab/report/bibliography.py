"""Read BibTeX files with pandoc, and write out the entries that a report cites."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pypandoc

from gemmlab.errors import InputError
from gemmlab.files.text import read_text

Entries = dict[str, dict[str, Any]]  # in CSL's JSON, by key


def read_bibliography(files: Iterable[Path]) -> Entries:
    """Of two files with one key, the later one wins."""
    entries: Entries = {}
    for path in files:
        try:
            found = json.loads(pypandoc.convert_text(read_text(path), "csljson", "biblatex"))
        except RuntimeError as error:
            cause = " ".join(str(error).partition("conversion:")[2].split())
            raise InputError(f"{path} is not valid BibTeX: {cause}") from None
        keys = [entry["id"] for entry in found]
        if not keys:
            raise InputError(f"{path} holds no BibTeX entry, such as @article{{key, ...}}")
        if repeated := [key for i, key in enumerate(keys) if key in keys[:i]]:
            raise InputError(f"{path} has two entries with the key {repeated[0]}")
        entries |= dict(zip(keys, found, strict=True))
    return entries


def to_bibtex(entries: Entries, keys: Iterable[str]) -> str:
    cited = [entries[key] for key in dict.fromkeys(keys)]
    keep_case = ["--metadata=lang:und"]  # pandoc would capitalise an English title's words
    return pypandoc.convert_text(json.dumps(cited), "biblatex", "csljson", keep_case)
