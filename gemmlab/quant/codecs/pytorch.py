"""PyTorch's two-per-byte form, and its reorder for the CUTLASS mixed-type kernel."""

from functools import partial

import numpy as np

from gemmlab.errors import InputError
from gemmlab.quant.codecs import common
from gemmlab.quant.codecs.common import Arrays, Codec, Stored
from gemmlab.quant.integer_weight import IntegerWeight

_TWOS_COMPLEMENT = 8  # flipping this bit turns an offset nibble into a signed one, and back


def _encode_bytes(transposed: bool, weight: IntegerWeight) -> Arrays:
    codes = common.codes_around(weight, 8) ^ _TWOS_COMPLEMENT
    codes = codes.T if transposed else codes
    common.require_multiple(codes.shape[1], 2, "the packed dimension")
    common.require_multiple(weight.codes.shape[1], weight.group_size, "the input size")
    packed = common.pack_words(codes, 4, "int8")
    return {"weight": packed, "scale": weight.scales}


def _decode_bytes(transposed: bool, stored: Stored) -> IntegerWeight:
    codes = common.unpack_words(stored.integers("weight", 1), 4) ^ _TWOS_COMPLEMENT
    scales, fmt = stored.scales("scale", None)
    by_group = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    return common.assemble(stored, 4, codes.T if transposed else codes, 8, (by_group, fmt))


def _cutlass_order(rows: int, length: int, bits: int) -> np.ndarray:
    """The place of each weight (n, k) among the stored elements."""
    common.require_multiple(rows, 64, "the output size")
    common.require_multiple(length, 64, "the input size")
    n, k = np.ogrid[:rows, :length]
    k0, k1, k2, k3, k4, k5 = (k >> i & 1 for i in range(6))
    if bits == 8:
        within = 32 * k5 + 16 * k4 + 8 * k2 + 4 * k1 + 2 * k0 + k3
    else:
        within = 32 * k5 + 16 * k2 + 8 * k1 + 4 * k0 + 2 * k4 + k3
    c = 16 // bits  # outputs that are interleaved
    return (n // c * c * length + n % c * 64) + (k // 64 * 64 * c + within)


def _encode_cutlass(weight: IntegerWeight) -> Arrays:
    rows, length = weight.codes.shape
    if weight.scales.shape[1] != 1:
        raise InputError("it has one scale a channel: quantise with granularity='channel'")
    flat = np.empty(rows * length, np.uint8)
    flat[_cutlass_order(rows, length, weight.bits)] = common.codes_around(
        weight, 1 << (weight.bits - 1)
    )
    packed = common.pack_words(flat.reshape(length, rows), weight.bits, "uint8")
    return {"weight": packed, "scale": weight.scales[:, 0]}


def _decode_cutlass(stored: Stored) -> IntegerWeight:
    packed, (scales, fmt) = stored.integers("weight", 1), stored.scales("scale", 1)
    length, rows = len(packed), len(scales)
    bits = 8 if packed.shape[1] == rows else 4
    common.require_shape(packed, (length, rows * bits // 8), "weight")
    codes = common.unpack_words(packed, bits).ravel()[_cutlass_order(rows, length, bits)]
    return common.assemble(stored, bits, codes, 1 << (bits - 1), (scales[:, None], fmt))


CODECS = {
    "torch": Codec(partial(_encode_bytes, False), partial(_decode_bytes, False)),
    "torch_transposed": Codec(partial(_encode_bytes, True), partial(_decode_bytes, True)),
    "cutlass": Codec(_encode_cutlass, _decode_cutlass, (4, 8)),
}
