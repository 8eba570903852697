"""Take GGUF's blocks apart into codes, scales and minimums.

The `gguf` library knows where each bit lies, but gives only the finished values, which are
code × scale + minimum. So it decodes the blocks again with some fields replaced: with every scale
at 1 and no minimum, for instance, the values are the codes.
"""

from typing import NamedTuple

import gguf
import numpy as np
import torch

from gemmlab.formats.records import E2M1, FLOAT16, FLOAT32
from gemmlab.quant.integer_weight import IntegerWeight
from gemmlab.quant.quantized import Quantized

# What a field of a block holds. A K-quant's factor and offset are multiplied by a small integer for
# each group, and those integers are the "multipliers".
CODES, FACTOR, OFFSET, MULTIPLIERS = "codes", "factor", "offset", "multipliers"

Field = tuple[str, bytes]  # its role, and the bytes that stand in for it

_ONE = (FACTOR, b"\x00\x3c")  # 1 in float16
_MINUS_ZERO = b"\x00\x80"  # adding it changes nothing, not even the sign of a zero
_ADDED, _SUBTRACTED = (OFFSET, _MINUS_ZERO), (OFFSET, bytes(2))


def _largest_codes(size: int) -> Field:
    return CODES, b"\xff" * size


def _ones(size: int) -> Field:
    return MULTIPLIERS, b"\x01" * size


class BlockType(NamedTuple):
    bits: int
    group_size: int
    fields: tuple[Field, ...]  # in their order in a block


_Q3_K_ONES = (MULTIPLIERS, b"\x11" * 8 + b"\xaa" * 4)  # sixteen times 33, from which 32 is taken
TYPES = {
    "Q4_0": BlockType(4, 32, (_ONE, _largest_codes(16))),
    "Q4_1": BlockType(4, 32, (_ONE, _ADDED, _largest_codes(16))),
    "Q5_0": BlockType(5, 32, (_ONE, _largest_codes(20))),
    "Q5_1": BlockType(5, 32, (_ONE, _ADDED, _largest_codes(20))),
    "Q8_0": BlockType(8, 32, (_ONE, (CODES, b"\x7f" * 32))),
    "Q2_K": BlockType(2, 16, (_ones(16), _largest_codes(64), _ONE, _SUBTRACTED)),
    "Q3_K": BlockType(3, 16, (_largest_codes(96), _Q3_K_ONES, _ONE)),
    "Q4_K": BlockType(4, 32, (_ONE, _SUBTRACTED, _ones(12), _largest_codes(128))),
    "Q5_K": BlockType(5, 32, (_ONE, _SUBTRACTED, _ones(12), _largest_codes(160))),
    "Q6_K": BlockType(6, 16, (_largest_codes(192), _ones(16), _ONE)),
    "MXFP4": BlockType(4, 32, ((FACTOR, b"\x7f"), _largest_codes(16))),  # 0x7f is 1 in e8m0
}


def decode_blocks(blocks: np.ndarray, kind: str) -> Quantized:
    """A weight of the shape (out, in), from bytes of the shape (out, blocks, bytes of a block)."""
    bits, size, fields = TYPES[kind]
    stand_ins = dict(fields)
    codes = _values(blocks, kind, {role: x for role, x in fields if role != CODES})
    if kind == "MXFP4":
        scale = torch.from_numpy(blocks[..., 0].copy()).view(torch.float8_e8m0fnu)
        return Quantized(torch.from_numpy(codes), scale, E2M1.name, (1, size))

    half, has_minimum = 1 << (bits - 1), OFFSET in stand_ins
    zero = -half if has_minimum else 0  # codes above a minimum are unsigned, and ours are signed
    largest = np.float32(half - 1 - zero)
    without_offset = {role: x for role, x in fields if role in (CODES, OFFSET)}
    scales = _values(blocks, kind, without_offset)[:, ::size] / largest  # the division is exact
    minimums = _values(blocks, kind, {FACTOR: _MINUS_ZERO})[:, ::size] if has_minimum else None
    return IntegerWeight(
        bits,
        (codes + zero).astype(np.int8),
        np.full(scales.shape, zero, np.int16),
        scales,
        FLOAT32 if MULTIPLIERS in stand_ins else FLOAT16,
        size,
        minimums=minimums,
    ).quantized()


def _values(blocks: np.ndarray, kind: str, replaced: dict[str, bytes]) -> np.ndarray:
    """The library's values for the blocks, with other bytes in some of their fields."""
    blocks, start = blocks.copy(), 0
    for role, stand_in in TYPES[kind].fields:
        if role in replaced:
            blocks[..., start : start + len(stand_in)] = np.frombuffer(replaced[role], np.uint8)
        start += len(stand_in)
    with np.errstate(invalid="ignore"):
        return gguf.dequantize(blocks.reshape(len(blocks), -1), gguf.GGMLQuantizationType[kind])
