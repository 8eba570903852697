"""Operands that reach the engine as they are stored, in 8, 16 or 32 bits."""

import copy
import pickle

import numpy as np
import pytest
import torch

import gemmlab as gl
from gemmlab.engines.cpu.chain import run_chain
from gemmlab.formats.records import FORMATS, INT8, get_format
from gemmlab.formats.tensors import STORED_FORMATS, stored_view

from support import assert_same_bits, randn

NARROW = [dtype for dtype, fmt in STORED_FORMATS.items() if fmt.bits < 32]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: x.repeat_interleave(2, -1).repeat_interleave(3, -2)[..., 1::3, 1::2],
    "repeated": lambda x: x[..., :1, :].expand(x.shape),
}


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_every_word_is_decoded_as_torch_decodes_it(dtype, layout):
    fmt = STORED_FORMATS[dtype]
    words = torch.arange(1 << fmt.bits).to(getattr(torch, f"int{fmt.bits}"))
    entries = (e for name in ("a100", "b200", "mi300") for e in gl.device(name).profile.units)
    unit = next(e.unit for e in entries if fmt.name in e.formats and e.accumulator == "float32")
    for k in range(16):  # each place in a vector of words
        a = torch.zeros(len(words), 16, dtype=words.dtype)
        a[:, k] = words
        a = LAYOUTS[layout](a).view(dtype)
        ones = np.ones((16, 1), np.float32)
        assert_same_bits(
            run_chain(unit, stored_view(a), ones, (fmt, fmt)),
            run_chain(unit, a.float().numpy(), ones, (fmt, fmt)),
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("h100", torch.bfloat16),
        ("h100", torch.float8_e4m3fn),
        ("mi300", torch.float8_e5m2fnuz),
        ("mi250", torch.float16),
        ("a100", torch.float32),
    ],
)
def test_any_layout_gives_the_bits_of_a_widened_copy(device, dtype, layout):
    for shapes in [((1, 300), (300, 41)), ((2, 9, 37), (37, 70)), ((3, 33, 5), (3, 5, 8))]:
        words = getattr(torch, f"int{8 * dtype.itemsize}")  # torch cannot repeat FP8
        a, b = (LAYOUTS[layout](x.view(words)).view(dtype) for x in randn(*shapes, dtype=dtype))
        options = {"device": device, "dtype": dtype, "out_dtype": "fp32"}
        for schedule in (None, {"splits": 3, "tile": 32, "order": "interleaved"}, {"stagger": 2}):
            stored = gl.matmul(a, b, schedule=schedule, **options)
            wide = gl.matmul(a.double(), b.double(), schedule=schedule, **options)
            assert_same_bits(stored.values, wide.values)
        assert_same_bits(stored.reference, wide.reference)
        assert stored.errors() == wide.errors()


@pytest.mark.parametrize("rows", [8, 2100], ids=["small", "large"])
def test_a_result_keeps_the_operands_that_it_was_given(rows):
    x, w = randn((1, 2048), (rows, 2048), dtype=torch.bfloat16)
    expected, result = gl.exact_matmul(x, w.T), gl.linear(x, w, device="h100")
    w.data.zero_()
    assert_same_bits(result.reference, expected)
    assert not gl.linear(x, w, device="h100").values.any()


@pytest.mark.parametrize("recipe", [None, "row"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_callers_tensors_can_still_be_resized(dtype, recipe):
    layer, x = torch.nn.Linear(32, 16, dtype=dtype), torch.ones(2, 32, dtype=dtype)
    gl.linear(x, layer.weight, device="h100")
    with gl.emulate("h100", recipe=recipe):
        layer(x)
    assert x.untyped_storage().resizable() and layer.weight.untyped_storage().resizable()


def test_a_negated_view_is_read_as_its_values():
    x = torch.complex(*randn((4, 4), (4, 4))).conj().imag
    assert x.is_neg()
    assert_same_bits(gl.matmul(x, torch.eye(4), device="h100").values, x.resolve_neg())


def test_casting_float32_up_warns_of_nothing(recwarn):
    assert gl.matmul(torch.ones(3), torch.ones(3), device="h100", dtype="fp64").values == 3
    assert not recwarn


def test_a_format_stays_itself_when_it_is_copied():
    for fmt in [*map(get_format, FORMATS), INT8]:
        assert pickle.loads(pickle.dumps(fmt)) == copy.deepcopy(fmt) == fmt


def test_a_large_weights_copy_is_its_own_while_any_window_of_it_lives():
    x, w = torch.ones(1, 4096).bfloat16(), torch.ones(2048, 4096).bfloat16()
    gl.linear(x, w, device="h100")  # which leaves its memory for the next copy
    window = gl.linear(x, w, device="h100")._problem.window(0, slice(1), slice(2))
    kept = gl.linear(x, w.mul_(2), device="h100")
    for _ in range(2):
        gl.linear(x, w.mul_(2), device="h100")
    assert (window.reference() == 4096).all()
    assert (kept.reference == 8192).all()


@pytest.mark.parametrize(("rows", "columns"), [(1, 320), (2, 320), (1, 300), (3, 320)])
def test_a_weight_that_is_copied_as_it_is_read_is_copied_whole(rows, columns, monkeypatch):
    monkeypatch.setattr("gemmlab.ops.operands._WORTH_KEEPING", range(1, 2))
    monkeypatch.setattr("gemmlab.compiling._WORTH_A_THREAD", 1)
    calls = [
        lambda x, w: gl.linear(x, w, device="h100"),
        lambda x, w: gl.matmul(x, w.T, device="h100"),
        lambda x, w: gl.matmul(x, w, device="h100", transpose_b=True),
        lambda x, w: gl.matmul(x, w.T, device="h100", schedule=gl.Schedule(splits=2)),
        lambda x, w: gl.matmul(x, w.T, device="ieee"),
    ]
    for seed, call in enumerate(calls):
        x, w = (np.random.default_rng(seed).integers(-9, 9, (n, 256)) for n in (rows, columns))
        weight = torch.tensor(w).bfloat16()
        result = call(torch.tensor(x).bfloat16(), weight)
        weight.zero_()
        assert (result.reference.numpy() == x @ w.T).all()
        assert result.values.equal(result.reference.bfloat16())
