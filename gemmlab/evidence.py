"""The labels that say how far a stage of a result can be trusted."""

from collections.abc import Iterable
from typing import Any

Plan = dict[str, dict[str, Any]]  # each stage of a result, by its name

MEASURED = "measured"
MATCHES_HARDWARE = "matches hardware"
PUBLISHED_MODEL = "published model"
ASSUMED = "assumed"
EXACT = "exact"  # in place of a label, for numbers that no device takes part in

# From the strongest to the weakest.
MEANINGS = {
    MEASURED: "ran on that hardware, in this run",
    MATCHES_HARDWARE: "emulated; reproduces results recorded on that architecture and format",
    PUBLISHED_MODEL: "emulated from a published description, with no recording to check it against",
    ASSUMED: "emulated from a stated assumption",
}


def weakest(labels: Iterable[str]) -> str:
    return max(labels, key=list(MEANINGS).index)


def stage(evidence: str, description: str, **details: Any) -> dict[str, Any]:
    """One entry of a plan."""
    return {"evidence": evidence, "description": description, **details}
