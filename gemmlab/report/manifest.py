"""The record of what a report was made from."""

import hashlib
from pathlib import Path
from typing import Any

import pypandoc

from gemmlab.errors import InputError
from gemmlab.files.text import read_json
from gemmlab.report.chapters import Chapter
from gemmlab.report.environment import environment
from gemmlab.report.job import Job, load_checkpoint

FORMAT_VERSION = 1
FILE = "manifest.json"

_KEYS = {
    "parameters": dict, "preset": str, "inputs": dict, "notebooks": dict, "outputs": dict,
    "versions": dict, "code": dict,
}  # fmt: skip


def describe(job: Job) -> dict[str, Any]:
    """The manifest, less the hashes of the outputs and where each notebook ran."""
    given = job.parameters
    names = [*(given.tensors or ()), given.recording, given.bibliography]
    inputs = [Path(name) for name in filter(None, names)]
    inputs += capture_files(given.captures) if given.captures else []
    live = job.live and {
        "name": job.live.name,
        "title": job.live.title,
        "library": job.live.library,
    }
    profiles: dict[str, Any] = {"device": job.device.name, "profile": _profile(job)}
    if job.others:
        profiles = {"device": None, "profile": None}
        profiles["compared"] = {other.device.name: _profile(other) for other in job.others}
    own = environment()
    return {
        "format_version": FORMAT_VERSION,
        **profiles,
        "mode": "measured" if job.live else "emulated",
        "live": live,
        "engine": job.engine,
        "preset": job.preset,
        "parameters": job.notebook_parameters,
        "seeds": list(given.seeds),
        "inputs": {str(path): {"sha256": sha256(path)} for path in inputs} | _checkpoint(job),
        "notebooks": {nb.name: {"sha256": nb.sha256} for nb in job.notebooks},
        "code": {"sha256": own["code"]},
        "versions": own["versions"] | {"pandoc": pypandoc.get_pandoc_version()},
    }


def read_manifest(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or "format_version" not in content:
        raise InputError(f"{path} is not a report's manifest: it has no format_version")
    if content["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path}: format_version is {content['format_version']!r}, and this gemmlab reads "
            f"versions up to {FORMAT_VERSION}; upgrade gemmlab"
        )
    for key, kind in _KEYS.items():
        if not isinstance(content.get(key), kind):
            raise InputError(f"{path} is damaged: its {key} is missing")
    for key in ("inputs", "notebooks", "outputs"):
        for name, entry in content[key].items():
            if not isinstance(entry, dict) or not isinstance(entry.get("sha256"), str):
                raise InputError(f"{path} is damaged: {name} in its {key} has no sha256")
    if "report.pdf" not in content["outputs"]:
        raise InputError(f"{path} is damaged: its outputs do not list report.pdf")
    return content


def altered_outputs(folder: Path, record: dict[str, Any]) -> list[str]:
    """The files in a report's folder that do not have the hash that its manifest gives them."""
    return [
        name
        for name, entry in record["outputs"].items()
        if (folder / name).is_file() and sha256(folder / name) != entry["sha256"]
    ]


def capture_files(folder: str) -> list[Path]:
    return sorted(Path(folder).rglob("[abcd]_*_*.txt"))


def _profile(job: Job) -> dict[str, Any]:
    return {"sha256": job.device.sha256, "content": job.device.profile.model_dump(mode="json")}


def output_hashes(folder: Path, chapters: list[Chapter]) -> dict[str, dict[str, Any]]:
    """A table's entry also names any columns that hold results of the machine's own libraries."""
    files = sorted([*folder.glob("report.*"), *folder.glob("tables/*"), *folder.glob("figures/*")])
    entries = {path.relative_to(folder).as_posix(): {"sha256": sha256(path)} for path in files}
    for block in (block for chapter in chapters for block in chapter.blocks):
        if columns := block.payload.get("machine_dependent"):
            entries[f"tables/{block.payload['name']}.csv"]["machine_dependent"] = columns
    return entries


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _checkpoint(job: Job) -> dict[str, dict[str, str | None]]:
    """The hash is of the layer's decoded values, as the rest of the checkpoint is never read."""
    given = job.parameters
    if not given.checkpoint:
        return {}
    weight = load_checkpoint(given)
    digest = hashlib.sha256(weight.dequantize().numpy().tobytes()).hexdigest()
    return {given.checkpoint: {"layer": given.layer, "sha256": digest}}
