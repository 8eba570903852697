"""Read a device's name as people, drivers and torch write it."""

import re

# Words that tell cards of one architecture apart: brand, memory, board, partition and edition.
_NOT_THE_CHIP = re.compile(
    r"nvidia|amd|ati|geforce|tesla|instinct|radeon|\d+gb?|\d+g\.\d+gb|sxm\d*|pcie|hbm\w*|nvl|3e|pg\d+"
    r"|oam|vf|hf|mig|laptop|gpu|mobile|max|q|d|generation|blackwell|workstation|server|edition|dual"
    r"|ac|slot|sff|graphics|accelerator|ti|super|xtx|xt|gre"
)

# What no profile models: a pattern of the name, the architecture, and the nearest profile.
_WITHOUT_EVIDENCE = (
    (r"mi35[05]x?|gfx950|cdna4", "CDNA4", "mi300"),
    (r"g?b300|sm103a?", "Blackwell Ultra", "b200"),
    (r"gb10|sm121a?|dgxspark", "GB10", "rtx5090"),
    (r"(jetson)?(agx)?orin.*|sm87", "Jetson Orin", "a100"),
    (r"gfx115\d|rdna3\.5|80[456]0s|8[89]0m", "RDNA3.5", "rdna3"),
    (
        r"gfx10\d\d|rdna[12]|rx[56]\d\d0|prow[56]\d00",
        "RDNA1 or RDNA2, without matrix units",
        "ieee",
    ),
    (r"gfx90[06]|mi[256][05]|vega.*", "Vega, without matrix units", "ieee"),
    (r"p100|p40?|gtx\d+|sm[356]\d|pascal", "an NVIDIA GPU without tensor cores", "ieee"),
    (r"zen4|znver4", "Zen 4", "zen5"),
    (r"(intel)?xeon.*|amx|sapphirerapids", "Intel's x86", "zen5"),
)


def chip_key(name: str) -> str:
    """The same text for all the names of one chip, such as "NVIDIA A100-SXM4-80GB" and "a100"."""
    text = name.lower()
    if bracketed := re.search(r"\[([^]]*)\]\s*$", text):  # rocm-smi: Navi 31 [Radeon RX 7900 XT]
        text = bracketed[1]
    text = re.split(r"[/:(]", text)[0]  # MI250X/MI250, gfx942:sramecc+:xnack-
    words = re.split(r"[\s_-]+", text.strip())
    kept = "".join(word for word in words if not _NOT_THE_CHIP.fullmatch(word)) or "".join(words)
    if re.fullmatch(r"[2-5]0[5-9]0(ti|super)*", kept):  # people leave out the RTX
        kept = f"rtx{kept}"
    # The same words without their spaces, and the suffix of a compiler's target such as sm_90a.
    kept = re.sub(r"^(nvidia|amd)?(geforce|tesla|instinct|radeon)?", "", kept)
    return re.sub(
        r"(?<=\d)(ti|super|xtx|xt|gre|pcie|sxm\d?|nvl)+$|(?<=^sm\d\d)a$|(?<=^sm\d\d\d)a$", "", kept
    )


def without_evidence(name: str) -> tuple[str, str] | None:
    """The architecture and the nearest profile, if this names a chip that gemmlab cannot model."""
    key = chip_key(name)
    found = (row[1:] for row in _WITHOUT_EVIDENCE if re.fullmatch(row[0], key))
    return next(found, None)
