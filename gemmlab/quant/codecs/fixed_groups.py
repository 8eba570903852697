"""Layouts with a float16 scale for every 32 weights: MLC's, and GGUF's Q4_0 and Q8_0."""

from functools import partial

import numpy as np

from gemmlab.errors import InputError
from gemmlab.formats.records import FLOAT16
from gemmlab.quant.codecs import common
from gemmlab.quant.codecs.common import Arrays, Codec, Stored
from gemmlab.quant.integer_weight import IntegerWeight

_MLC_ZERO = 7
GGUF_BLOCK_BYTES = {4: 18, 8: 34}


def _encode_mlc(by_input: bool, weight: IntegerWeight) -> Arrays:
    scales = common.half_scales_per_32(weight)
    words = common.pack_words(common.codes_around(weight, _MLC_ZERO), 4, "uint32")
    arrays = {"q_weight": words, "q_scale": scales}
    return {name: x.T if by_input else x for name, x in arrays.items()}


def _decode_mlc(by_input: bool, stored: Stored) -> IntegerWeight:
    words, (scales, fmt) = stored.integers("q_weight", 4), stored.scales("q_scale")
    words, scales = (words.T, scales.T) if by_input else (words, scales)
    if words.shape != (len(scales), 4 * scales.shape[1]) and stored.group_size is None:
        raise InputError(
            f"(out, words) is {words.shape} and (out, scales) is {scales.shape}, which is not one "
            "scale for 32 weights: try the other MLC layout, or pass group_size"
        )
    return common.assemble(stored, 4, common.unpack_words(words, 4), _MLC_ZERO, (scales, fmt))


def _encode_gguf(weight: IntegerWeight) -> Arrays:
    scales = common.half_scales_per_32(weight).astype("<f2")
    codes = common.codes_around(weight, 1 << (weight.bits - 1)).reshape(*scales.shape, 32)
    payload = codes ^ 0x80 if weight.bits == 8 else codes[..., :16] | codes[..., 16:] << 4
    blocks = np.concatenate([np.ascontiguousarray(scales[..., None]).view(np.uint8), payload], -1)
    return {"data": blocks.reshape(len(blocks), -1)}


def _decode_gguf(bits: int, stored: Stored) -> IntegerWeight:
    data, size = stored.integers("data", 1).view(np.uint8), GGUF_BLOCK_BYTES[bits]
    if stored.group_size not in (None, 32):
        raise InputError(f"its groups have 32 weights, not {stored.group_size}")
    common.require_multiple(data.shape[1], size, "a row's length in bytes")
    blocks = data.reshape(len(data), data.shape[1] // size, size)
    scales = np.ascontiguousarray(blocks[..., :2]).view("<f2")[..., 0]
    payload = blocks[..., 2:]
    codes = payload ^ 0x80 if bits == 8 else np.concatenate([payload & 15, payload >> 4], -1)
    codes = codes.reshape(len(data), 32 * blocks.shape[1])
    return common.assemble(stored, bits, codes, 1 << (bits - 1), (scales, FLOAT16))


CODECS = {
    "mlc": Codec(partial(_encode_mlc, True), partial(_decode_mlc, True)),
    "mlc_transposed": Codec(partial(_encode_mlc, False), partial(_decode_mlc, False)),
    "gguf_q4_0": Codec(_encode_gguf, partial(_decode_gguf, 4)),
    "gguf_q8_0": Codec(_encode_gguf, partial(_decode_gguf, 8), (8,)),
}
