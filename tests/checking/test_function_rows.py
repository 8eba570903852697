"""Large outputs, which are judged on some of their rows, and what the runs cost."""

import math
import weakref

import torch
import torch.nn.functional as F

from support import randn
from torch_references import BF16, E4M3, experts, fails, gradients, passes, quantise


def test_a_large_output_takes_few_whole_runs_and_its_cause_is_sought_on_some_rows():
    x, w = randn((256, 256), (256,), dtype=BF16)
    heights = []

    def op(x, w):
        heights.append(len(x))
        return F.silu(x) * w

    passes(F.silu(x) * w, x, w, op=op)
    assert heights == [256, 64, 64, 64]
    assert "another activation, gelu" in fails(F.gelu(x) * w, x, w, op=op)
    assert heights.count(256) <= 8
    out = F.silu(x) * w
    out[7] *= 2
    assert "No known cause" in fails(out, x, w, op=op)
    assert "gelu" in fails(F.gelu(x).cumsum(0), x, op=lambda x: F.silu(x).cumsum(0))


def test_no_run_keeps_the_tensors_of_an_earlier_one():
    (x,) = randn((8, 16), dtype=BF16)
    made, alive = [], []

    def op(x):
        alive.append(sum(ref() is not None for ref in made))
        out = gradients(lambda x: x.softmax(-1))(x, x)[0]
        made.append(weakref.ref(out.untyped_storage()))
        return out

    fails(1.05 * gradients(lambda x: x.softmax(-1))(x, x)[0], x, op=op)
    assert len(alive) > 6 and max(alive) <= 1


def test_rows_that_are_plainly_right_take_no_runs_and_hide_no_fault():
    (x,) = randn((1024, 512), dtype=BF16)
    heights = []

    def op(x):
        heights.append(len(x))
        return F.silu(x)

    passes(out := F.silu(x), x, op=op)
    assert heights == [1024, 32, 32, 32]
    for row in (1, 2, 1023):
        assert f"row {row}," in fails(out.index_fill(0, torch.tensor(row), math.nan), x, op=op)
    out[5, x[5].argmax()] *= 1.1
    assert "1 of 524,288" in fails(out, x, op=op)
    assert "too large" in fails((F.silu(x.float()) * 1.008).bfloat16(), x, op=op)
    copy = x.clone()
    copy.view(torch.int16)[5, 5] += 1
    assert "1 of 524,288" in fails(copy, x, op=torch.clone)
    passes(x.float().cumsum(0).bfloat16(), x, op=lambda x: x.cumsum(0))


def with_heights(function):
    """The function, and a list of the number of rows in each of its calls."""

    def op(x, *others):
        heights.append(x.shape[-2])
        return function(x, *others)

    return op, (heights := [])


def test_a_failure_in_every_row_is_described_from_a_sample():
    (x,) = randn((2, 256, 256), dtype=BF16)
    op, heights = with_heights(F.silu)
    message = fails(F.gelu(x), x, op=op)
    assert "a sample: 32 of the 256 positions along axis 1" in message and "gelu" in message
    assert heights.count(256) == 1
    message = fails(2 * x.flatten().exp(), x.flatten(), op=torch.exp)
    assert "all over" in message and "first is at (0,)" in message


def test_a_failure_in_some_rows_is_placed_among_all():
    (x,) = randn((512, 256), dtype=BF16)
    op, heights = with_heights(torch.exp)
    tile, most, diagonal = x.exp(), x.exp(), x.exp()
    tile[96:112, 64:128], most[200:] = 0, 0
    assert "tile: rows 96 to 111, columns 64 to 127" in fails(tile, x, op=op)
    assert heights.count(512) == 1
    assert "rows 200 to 511" in fails(most, x, op=op)
    for row in range(0, 512, 32):
        diagonal[row : row + 32, row % 256 : row % 256 + 32] = 0
    assert "16 of the 128 tiles of 32×32" in fails(diagonal, x, op=op)


def test_a_quantisers_ties_are_moved_only_in_the_rows_that_differ():
    (x,) = randn((512, 256), dtype=BF16)
    x[:40, 0] = 21  # many values of these rows then lie at ties
    op, heights = with_heights(quantise)
    scale = quantise(x)[1]
    codes = (x / scale * (1 + 2**-23)).to(E4M3)
    assert not torch.equal(codes.float(), quantise(x)[0].float())
    passes((codes, scale), x, op=op)
    assert heights.count(512) == 1
    codes.view(torch.uint8)[300, 7] ^= 4
    assert "row 300, column 7" in fails((codes, scale), x, op=op)
    passes(x > 0, x, op=lambda x: x > 0)


def test_a_dropped_token_is_confirmed_on_its_own_row():
    x, router, w = randn((1024, 64), (64, 4), (4, 64, 64), dtype=BF16)
    op, heights = with_heights(experts)
    passes(out := experts(x, router / 8, w), x, router / 8, w, op=op)
    heights.clear()
    out[700] = 0
    assert "row 700," in fails(out, x, router / 8, w, op=op)
    assert heights.count(1024) <= 7
