"""`emulate` writes only where torch would, and puts torch's switches back."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import gemmlab as gl
from gemmlab.models import operator_traits

from support import assert_same_bits, randn

aten = torch.ops.aten
A, B, V, C = (torch.ones(shape) for shape in [(5, 7), (7, 3), 7, ()])
IMAGE, KERNEL = torch.ones(1, 2, 4, 4), torch.ones(3, 2, 2, 2)
GEOMETRY = [1, 1], [0, 0], [1, 1], False, [0, 0], 1

# Each form, and the shape of its result. Sums of ones are exact, so torch gives the right values.
FORMS = {
    "addmm_": (lambda z: z.addmm_(A, B), (5, 3)),
    "addmv_": (lambda z: z.addmv_(A, V), (5,)),
    "baddbmm_": (lambda z: z.baddbmm_(A[None], B[None]), (1, 5, 3)),
    "addbmm_": (lambda z: z.addbmm_(A[None], B[None]), (5, 3)),
    "mm": (lambda z: torch.mm(A, B, out=z), (5, 3)),
    "bmm": (lambda z: torch.bmm(A[None], B[None], out=z), (1, 5, 3)),
    "mv": (lambda z: torch.mv(A, V, out=z), (5,)),
    "dot": (lambda z: torch.dot(V, V, out=z), ()),
    "vdot": (lambda z: torch.vdot(V, V, out=z), ()),
    "matmul": (lambda z: torch.matmul(A, B, out=z), (5, 3)),
    "addmm": (lambda z: torch.addmm(C, A, B, out=z), (5, 3)),
    "addmv": (lambda z: torch.addmv(C, A, V, out=z), (5,)),
    "baddbmm": (lambda z: torch.baddbmm(C, A[None], B[None], out=z), (1, 5, 3)),
    "addbmm": (lambda z: torch.addbmm(C, A[None], B[None], out=z), (5, 3)),
    "activation": (lambda z: torch._addmm_activation(C, A, B, out=z), (5, 3)),
    "conv": (lambda z: aten.convolution.out(IMAGE, KERNEL, None, *GEOMETRY, out=z), (1, 3, 3, 3)),
}
TARGETS = {
    "fitting": lambda memory, shape: memory[: shape.numel()].view(shape),
    "strided": lambda memory, shape: memory[: 2 * shape.numel() : 2].view(shape),
    "empty": lambda memory, shape: memory[:0],
    "one row": lambda memory, shape: memory[: shape[-1:].numel()],
    "one element": lambda memory, shape: memory[:1],
    "larger": lambda memory, shape: memory[: 2 * shape.numel()].view(2, *shape),
    "float64": lambda memory, shape: torch.ones(shape, dtype=torch.float64),
    "float16": lambda memory, shape: torch.ones(shape, dtype=torch.float16),
}


def outcome(form, target):
    """What a call raises or returns, and the memory around its target afterwards."""
    (call, shape), memory = FORMS[form], torch.ones(64)
    place = TARGETS[target](memory, torch.Size(shape))
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            returned = call(place) is place, place.tolist()
        except (RuntimeError, IndexError) as error:
            returned = str(error)
    return returned, memory.tolist(), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("form", FORMS)
def test_in_place_and_out_forms_write_and_refuse_as_torch_does(form):
    expected = {target: outcome(form, target) for target in TARGETS}
    with gl.emulate("mi250") as emulation:
        assert {target: outcome(form, target) for target in TARGETS} == expected
    accepted = sum(not isinstance(returned, str) for returned, *_ in expected.values())
    assert emulation.products == accepted


def test_an_out_that_torch_resizes_gets_the_devices_bits():
    a, b = randn((5, 300), (300, 7), dtype=torch.float16)
    with gl.emulate("adreno"), pytest.warns(UserWarning, match="resized"):
        out = torch.mm(a, b, out=torch.empty(2).half())
    assert_same_bits(out, gl.matmul(a, b, device="adreno").values)


def test_an_operator_with_several_outs_fills_each():
    arguments = torch.ones(1, 3, 3, 3), IMAGE, KERNEL, [3], *GEOMETRY, [True] * 3
    outs = {f"out{i}": torch.empty(0) for i in range(3)}
    with gl.emulate("mi250"):
        aten.convolution_backward.out(*arguments, **outs)
    torch.testing.assert_close(tuple(outs.values()), aten.convolution_backward(*arguments))


def test_a_compiled_function_is_emulated_inside_and_compiled_afterwards():
    a, b = randn((5, 300), (300, 7), dtype=torch.float16)
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def product(a, b):
        return a @ b

    for compilations in (0, 1):
        with gl.emulate("adreno"):
            assert_same_bits(product(a, b), gl.matmul(a, b, device="adreno").values)
        assert len(graphs) == compilations
        assert_same_bits(product(a, b), a @ b)
        assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_block_may_be_opened_in_a_compiled_function():
    a, b = randn((5, 300), (7, 300), dtype=torch.float16)
    run = gl.emulate("adreno")

    @torch.compile(backend="eager")
    def product(a, b):
        with run:
            return functional.linear(a * 2, b)

    assert_same_bits(product(a, b), gl.linear(a * 2, b, device="adreno").values)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_runs_and_is_listed():
    q, k, v = randn(*[(1, 2, 8, 16)] * 3)
    with pytest.warns(RuntimeWarning, match="not emulated.*flex_attention"), gl.emulate("h100"):
        out = flex_attention(q, k, v)
    torch.testing.assert_close(out, (q @ k.mT / 4).softmax(-1) @ v)


def test_other_operators_keep_torchs_bits_in_inference_mode():
    def others():
        torch.manual_seed(0)
        resized = functional.interpolate(x, scale_factor=1.7, mode="bilinear")
        return resized, functional.rms_norm(x, [9]), functional.dropout(x, 0.3), A @ B

    (x,) = randn((2, 3, 9, 9))
    with torch.inference_mode(), gl.emulate("h100"):
        inside = others()
    torch.testing.assert_close(inside, others(), rtol=0, atol=0)


def test_an_operator_with_a_kernel_for_its_device_is_left_whole():
    """As _fused_rms_norm has on CUDA, beside the parts that the CPU runs."""
    on_a_gpu = SimpleNamespace(device=torch.device("cuda"), is_nested=False)
    with torch.library._scoped_library("gemmlab_norms", "DEF") as library:
        library.define("fused(Tensor x) -> Tensor")
        for key in ("CompositeImplicitAutograd", "CUDA"):
            library.impl("fused", torch.clone, key)
        assert operator_traits.comes_apart(torch.ops.gemmlab_norms.fused.default, [A])
        assert not operator_traits.comes_apart(torch.ops.gemmlab_norms.fused.default, [on_a_gpu])


def switches():
    return (
        torch.backends.mkldnn.enabled,
        torch.backends.mha.get_fastpath_enabled(),
        torch._dynamo.eval_frame._stance.stance,
        is_in_torch_dispatch_mode(),
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear", "AutogradCPU"),
    )


@pytest.mark.parametrize("share", [False, True], ids=["two emulations", "one emulation"])
def test_blocks_that_overlap_in_two_threads_restore_the_switches(share):
    layer, before = nn.Linear(7, 3), switches()
    first = gl.emulate("a100", log=True)
    second = first if share else gl.emulate("mi250", log=True)
    with ThreadPoolExecutor(1) as other, ExitStack() as others_block:
        with first:
            other.submit(others_block.enter_context, second).result()
            layer(A)
        assert switches()[:4] == (False, False, "force_eager", True)
        layer(A)  # in no block
        other.submit(layer, A).result()
        other.submit(others_block.close).result()
    assert switches() == before
    assert list(first.log.layer) == list(second.log.layer) == ["Linear"] * (1 + share)


def test_a_model_that_runs_in_another_thread_does_not_name_this_threads_products():
    inside, done = threading.Event(), threading.Event()

    class Waiting(nn.Module):
        def forward(self):
            inside.set()
            done.wait()

    with ThreadPoolExecutor(1) as other, gl.emulate("a100", log=True) as emulation:
        other.submit(Waiting())
        try:
            inside.wait()
            A @ B
        finally:
            done.set()
    assert list(emulation.log.layer) == [""]


def test_a_block_that_emulates_nothing_warns():
    emulation = gl.emulate("h100")
    with warnings.catch_warnings(action="error"), emulation:
        A @ B
    nothing = pytest.warns(RuntimeWarning, match="nothing was emulated as h100")
    with nothing as caught, ThreadPoolExecutor(1) as other, emulation:
        other.submit(torch.mm, A, B).result()
    assert caught[0].filename == __file__


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_frozen_convolution_is_listed_beside_products_that_are_emulated():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(8, 2)).eval()
    frozen = torch.jit.optimize_for_inference(torch.jit.script(model))
    with pytest.warns(RuntimeWarning, match="to_mkldnn"), gl.emulate("h100") as emulation:
        frozen(IMAGE)
    assert emulation.products == 1


def test_an_encoder_computes_its_padded_positions_as_in_training():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    encoder, (x,) = nn.TransformerEncoder(layer, 1), randn((2, 4, 8))
    padded = torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        training = encoder(x, src_key_padding_mask=padded)
        with gl.emulate("mi250"):
            emulated = encoder.eval()(x, src_key_padding_mask=padded)
    assert training[padded].all()
    torch.testing.assert_close(emulated, training)
