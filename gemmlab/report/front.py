"""What a report says of itself: its title page, and a paper's note on method and evidence."""

from pathlib import Path
from typing import Any

from gemmlab.engines.engine import CPU
from gemmlab.evidence import ASSUMED, MEANINGS
from gemmlab.formats.records import get_format
from gemmlab.notebook.wording import join, literal
from gemmlab.report.job import Job


def method_note(job: Job, manifest: dict[str, Any]) -> str:
    """Markdown that stands for the method and the evidence chapters in a paper."""
    version = manifest["versions"]["gemmlab"]
    sentences = [
        f"Emulated results come from gemmlab {version}, which models each matrix unit bit by bit. "
        "Its errors are taken against the exact product of the stored operands. A library's order "
        "of summation cannot be predicted, so the model runs one chain in the order of $K$ unless "
        "the text gives a schedule; a real library may return other bits."
    ]
    if job.live:
        sentences.append(
            f"Measured results ran on {literal(job.live.title)} with {literal(job.live.library)}."
        )
    used = {ASSUMED}
    for device in (other.device for other in job.others or [job]):
        units: dict[tuple[str, str], list[str]] = {}  # the formats of each label and source
        for name in device.formats:
            entry = next(entry for entry in device.profile.units if name in entry.formats)
            units.setdefault((entry.evidence, entry.source), []).append(get_format(name).short_name)
        used |= {label for label, _ in units}
        listed = (
            f"{join(formats)}: *{label}* ({literal(source)})"
            for (label, source), formats in units.items()
        )
        sentences.append(
            f"The units of the {literal(device.title)} are, for {'; for '.join(listed)}."
        )
    sentences += [
        f"*{label.capitalize()}* means {meaning}."
        for label, meaning in MEANINGS.items()
        if label in used
    ]
    return "# Method and evidence\n\n" + " ".join(sentences)


def title_page(job: Job, manifest: dict[str, Any]) -> dict[str, Any]:
    device, live, given = job.device, job.live, job.parameters
    profiles = [other.device for other in job.others] or [device]
    status, absent = "Emulated, not measured", "GPU" if job.others else device.title
    absent = absent if job.engine == CPU else "matrix unit"  # the engine may be that very GPU
    statement = (
        f"No {absent} ran for this report. Its results come from a bit-level software model "
        "of the matrix unit, under stated assumptions about the library around it. Captions "
        "name the evidence for each result."
    )
    if live:
        status = f"Measured on {live.title}; {device.title} emulated"
        statement = (
            f"Results marked “measured” ran on {live.title} as {live.name}, with {live.library}. "
            f"Results marked “emulated” come from a software model of the {device.title}. "
            "Captions name the evidence for each result."
        )
    files = [("Tensors", name) for name in (*(given.tensors or ()), given.checkpoint) if name]
    files += [("Recording", given.recording)] if given.recording else []
    ran_on = [entry["ran_on"]["versions"] for entry in manifest["notebooks"].values()]
    takes_seeds = any("seeds" in notebook.parameters for notebook in job.notebooks)
    facts = [
        *(("Profile", f"{p.name}, SHA-256 {p.sha256[:16]}…") for p in profiles),
        ("Preset", job.preset),
        *([("Engine", f"{job.engine}, which changes no bit")] if job.engine != CPU else []),
        *([("Seeds", ", ".join(map(str, given.seeds)))] if takes_seeds else []),
        *(
            (kind, f"{Path(name).name}, SHA-256 {manifest['inputs'][name]['sha256'][:16]}…")
            for kind, name in files
        ),
        (
            "Software",
            ", ".join(
                f"{name} {' and '.join(dict.fromkeys(versions[name] for versions in ran_on))}"
                for name in ("gemmlab", "torch", "numpy", "numba")
            ),
        ),
    ]
    subject = f"{len(profiles)} devices" if job.others else device.title
    return {
        "title": given.title or f"The accuracy of matrix multiplication on {subject}",
        "authors": list(job.parameters.authors),
        "status": status,
        "statement": statement,
        "facts": facts,
    }
