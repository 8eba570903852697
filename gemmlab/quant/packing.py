"""Pack integer weights into other projects' layouts, and unpack them. No value ever changes."""

from collections.abc import Mapping
from numbers import Integral

import torch

from gemmlab.errors import InputError, choose, warn
from gemmlab.quant.codecs import fixed_groups, hub, pytorch
from gemmlab.quant.codecs.common import Stored
from gemmlab.quant.integer_weight import IntegerWeight
from gemmlab.quant.quantized import Quantized

CODECS = pytorch.CODECS | fixed_groups.CODECS | hub.CODECS


def pack(weight: Quantized, layout: str) -> dict[str, torch.Tensor]:
    """The layout's tensors, by its own names, for an int4 or int8 weight of shape (out, in).

    A weight that the layout cannot hold exactly is refused.
    """
    layout, plain = choose("layout", layout, CODECS), IntegerWeight.of(weight)
    codec = CODECS[layout]
    try:
        _check_bits(plain.bits, codec.bits)
        if plain.group_index is not None and not codec.takes_group_index:
            raise InputError("it has no group index: use gptq_v2 or compressed_tensors")
        return codec.encode(plain)
    except InputError as error:
        raise InputError(f"cannot pack as {layout}: {error}") from None


def unpack(
    tensors: Mapping[str, object],
    layout: str,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    wrap_zeros: bool | None = None,
) -> Quantized:
    """The weight, of shape (out, in), that a layout's tensors hold.

    `bits` and `group_size` (-1 for one scale a channel) come from the shapes, and are checked if
    they are given. `wrap_zeros` says whether GPTQ v1's largest stored zero point means 0. A
    warning names any tensor that is no part of the layout.
    """
    layout = choose("layout", layout, CODECS)
    try:
        if not isinstance(tensors, Mapping):
            raise InputError(f"it takes a dict of named tensors, not {type(tensors).__name__}")
        if bits is not None:
            _check_bits(bits, CODECS[layout].bits)
        if group_size is not None and not (
            isinstance(group_size, Integral) and (0 < int(group_size) < 2**63 or group_size == -1)
        ):
            raise InputError(
                f"the group size must be positive and below 2**63, or -1, not {group_size!r}"
            )
        if wrap_zeros not in (True, False, None):
            raise InputError(f"wrap_zeros is True or False, not {wrap_zeros!r}")
        stored = Stored(tensors, bits, group_size, wrap_zeros)
        weight = CODECS[layout].decode(stored).quantized()
    except InputError as error:
        raise InputError(f"cannot unpack as {layout}: {error}") from None
    if wrap_zeros is not None and layout != "gptq_v1":
        warn(f"wrap_zeros is not used: it is for gptq_v1, not for {layout}")
    if left := [str(name) for name in tensors if stored.has(name) and name not in stored.read]:
        warn(f"these tensors are not used, as {layout} has no place for them: {', '.join(left)}")
    return weight


def _check_bits(bits: object, supported: tuple[int, ...]) -> None:
    if bits not in supported:
        widths = " or ".join(map(str, supported))
        raise InputError(f"{bits!r}-bit codes are not supported; it takes {widths} bits")
