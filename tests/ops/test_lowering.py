"""`plan["lowering"]` against descriptions written out here."""

import json

import torch

import gemmlab as gl


def tensor(op, name, shape, dtype="float32"):
    return {"op": op, "name": name, "shape": shape, "dtype": dtype}


def kernel(name, inputs, shape, dtype="float32", /, **attrs):
    return tensor("kernel", name, shape, dtype) | {"inputs": inputs, "attrs": attrs}


def check(result, nodes, gemms, operations):
    lowering = json.loads(json.dumps(result.plan, allow_nan=False))["lowering"]
    assert lowering["nodes"] == nodes
    assert [[g["batch"], g["m"], g["k"], g["n"]] for g in lowering["gemms"]] == gemms
    assert lowering["operations"] == operations


X, W, BIAS = torch.ones(8, 4), torch.ones(128, 4), torch.ones(128)
LAYER = [
    tensor("input", "x", [8, 4]),
    tensor("const", "w", [128, 4]),
    tensor("const", "bias", [128]),
]
IMAGE, FILTERS = torch.ones(1, 64, 7, 7), torch.ones(32, 64, 3, 1)
NORM = {"mean": [0] * 32, "var": [1] * 32}
GEOMETRY = {
    "stride": [1, 1],
    "padding": [0, 0, 0, 0],
    "dilation": [1, 1],
    "groups": 1,
    "data_layout": "NCHW",
    "kernel_layout": "OIHW",
}


def test_a_fused_linear_is_one_kernel_and_an_unfused_one_is_four():
    options = {"alpha": 0.5, "activation": "gelu", "device": "h100"}
    fused = kernel("linear", [0, 1, 2], [8, 128], alpha=0.5, activation="gelu")
    check(gl.linear(X, W, BIAS, **options), [*LAYER, fused], [[1, 8, 4, 128]], 8192)
    steps = [
        kernel("linear", [0, 1], [8, 128]),
        kernel("multiply", [3], [8, 128], alpha=0.5),
        kernel("add", [4, 2], [8, 128]),
        kernel("gelu", [5], [8, 128]),
    ]
    check(gl.linear(X, W, BIAS, fused=False, **options), LAYER + steps, [[1, 8, 4, 128]], 8192)


def test_dense_and_a_transposed_batch():
    steps = [kernel("dense", [0, 1], [8, 128]), kernel("add", [3, 2], [8, 128])]
    check(gl.dense(X, W, BIAS, device="mi100"), LAYER + steps, [[1, 8, 4, 128]], 2 * 8 * 128 * 4)
    result = gl.baddbmm(BIAS, X.expand(3, 8, 4), W, beta=2, transpose_b=True, device="mi100")
    nodes = [
        tensor("input", "a", [3, 8, 4]),
        tensor("input", "b", [128, 4]),
        tensor("input", "c", [128]),
        kernel("baddbmm", [0, 1, 2], [3, 8, 128], beta=2, transpose_b=True),
    ]
    check(result, nodes, [[3, 8, 4, 128]], 24576)


def test_gradients_in_both_conventions():
    grad, options = torch.ones(8, 128), {"activation": "relu", "device": "kunlun"}
    first = tensor("input", "grad", [8, 128])
    gated = [first, tensor("input", "reserve", [8, 128]), kernel("relu_grad", [0, 1], [8, 128])]
    xpu = gl.linear_grad(grad, X, W, reserve=grad, **options)
    nodes = [*gated, LAYER[0], kernel("linear_dw", [2, 3], [128, 4])]
    check(xpu.dw, nodes, [[1, 128, 8, 4]], 8192)
    check(xpu.dbias, [*gated, kernel("linear_dbias", [2], [128])], [[1, 128, 8, 1]], 1024)
    cuda = gl.linear_grad(grad, X, W, reserve=X, activation_on="input", **options)
    fused = kernel("linear_dx", [0, 1, 2], [8, 4], activation="relu_grad")
    nodes = [first, LAYER[1], tensor("input", "reserve", [8, 4]), fused]
    check(cuda.dx, nodes, [[1, 8, 128, 4]], 8192)


def test_dequantising_takes_the_weight_the_scale_and_then_x():
    weight = gl.quantize(torch.ones(16, 64).half(), "int4", group_size=32)
    nodes = [
        tensor("const", "weight", [16, 64], "int4"),
        tensor("const", "scale", [16, 2], "float16"),
        tensor("input", "x", [1, 3, 64], "float16"),
        kernel("dequant_matmul", [0, 1, 2], [1, 3, 16], "float16", group_size=32),
    ]
    result = gl.dequant_matmul(torch.ones(1, 3, 64).half(), weight, device="adreno")
    check(result, nodes, [[1, 3, 64, 16]], 6144)


def test_a_scaled_product():
    a, b = (gl.quantize(torch.ones(n, 32), "e4m3", granularity="row") for n in (3, 16))
    nodes = [
        tensor("input", "a", [3, 32], "float8_e4m3fn"),
        tensor("input", "b", [32, 16], "float8_e4m3fn"),
        tensor("input", "scale_a", [3, 1]),
        tensor("input", "scale_b", [1, 16]),
        kernel("scaled_mm", [0, 1, 2, 3], [3, 16], "bfloat16", recipe="row"),
    ]
    check(gl.scaled_mm(a, b.T, out_dtype="bf16", device="h100"), nodes, [[1, 3, 32, 16]], 3072)


def test_a_convolution_with_its_batch_norm_folded_and_not():
    operands = [tensor("input", "x", [1, 64, 7, 7]), tensor("const", "w", [32, 64, 3, 1])]
    options, out = {"batch_norm": NORM, "activation": "relu", "device": "adreno"}, [1, 32, 5, 7]
    folded = [
        tensor("const", "bias", [32]),
        kernel("conv2d", [0, 1, 2], out, **GEOMETRY, activation="relu", batch_norm="folded"),
    ]
    check(gl.conv2d(IMAGE, FILTERS, **options), operands + folded, [[1, 35, 192, 32]], 430080)
    unfolded = [
        kernel("conv2d", [0, 1], out, **GEOMETRY),
        *(tensor("const", name, [32]) for name in ("mean", "var", "gamma", "beta")),
        kernel("batch_norm", [2, 3, 4, 5, 6], out, eps=1e-5),
        kernel("relu", [7], out),
    ]
    result = gl.conv2d(IMAGE, FILTERS, fold=False, **options)
    check(result, operands + unfolded, [[1, 35, 192, 32]], 430080)


def test_a_transposed_convolution_is_a_product_for_each_remainder():
    result = gl.conv_transpose2d(
        IMAGE, torch.ones(64, 8, 3, 1), stride=(2, 1), groups=2, device="t4"
    )
    attrs = GEOMETRY | {"stride": [2, 1], "groups": 2, "kernel_layout": "IOHW"}
    nodes = [
        tensor("input", "x", [1, 64, 7, 7]),
        tensor("const", "w", [64, 8, 3, 1]),
        kernel("conv_transpose2d", [0, 1], [1, 16, 15, 7], **attrs, output_padding=[0, 0]),
    ]
    check(result, nodes, [[2, 56, 64, 8], [2, 49, 32, 8]], 164864)


def test_mobile_operators():
    image = tensor("input", "x", [1, 64, 7, 7])
    window = {"kernel_size": [3, 3], "stride": [2, 2], "padding": [0, 0]}
    pooled = kernel("avg_pool2d", [0], [1, 64, 3, 3], **window, count_include_pad=False)
    check(gl.mobile.avg_pool2d(IMAGE, 3, stride=2, device="adreno"), [image, pooled], [], 5184)
    largest = kernel("global_max_pool", [0], [1, 64], keepdims=False)
    result = gl.mobile.global_max_pool(IMAGE, keepdims=False, device="adreno")
    check(result, [image, largest], [], 3136)
    moved = kernel("reshape", [0], [1, 32, 14, 7], shape=[1, 32, 14, 7])
    check(gl.mobile.reshape(IMAGE, (1, 32, -1, 7), device="adreno"), [image, moved], [], 0)
    nodes = [
        tensor("input", "a", [8, 4]),
        tensor("input", "b", [4]),
        kernel("divide", [0, 1], [8, 4]),
    ]
    check(gl.mobile.divide(X, X[0], device="adreno"), nodes, [], 32)
