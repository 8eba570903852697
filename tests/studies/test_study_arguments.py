"""A study uses each argument whole, or says that it cannot."""

import inspect
from fractions import Fraction

import numpy as np
import pytest

import gemmlab as gl
from gemmlab.activations import activate

SIZES = ("size", "length", "steps", "trials", "history")
CALLS = [
    (name, key)
    for name in gl.studies.__all__
    for key in inspect.signature(getattr(gl.studies, name)).parameters
    if key in SIZES
]


@pytest.mark.parametrize(("name", "key"), CALLS)
def test_a_pair_is_never_taken_for_its_first_number(name, key):
    study = getattr(gl.studies, name)
    devices = ["h100"] if "devices" in inspect.signature(study).parameters else []
    with pytest.raises(gl.InputError, match=f"{key} must be one whole number"):
        study(*devices, **{key: (1, 512)})


def test_a_lone_name_is_not_read_letter_by_letter():
    table = gl.studies.side_by_side("t4", inputs="positive", lengths=8, size=2)
    assert set(table.input) == {"positive"}
    table = gl.studies.scale_sweep(formats="e5m2", margins=0, length=8, size=2)
    assert table.format.tolist() == ["float8_e5m2"]


def test_a_live_device_that_a_study_passes_over_is_named():
    table = gl.studies.delayed_scaling(["h100", gl.live_device("cpu")], steps=1)
    assert table.attrs["not_run"] == [("cpu (measured)", "the delayed-scaling loop")]


@pytest.mark.parametrize("device", ["kunlun", "mi300", "adreno"])
def test_a_layers_stages_are_explains(device):
    layer = gl.studies.load_layer(None, sample_work=1e5)
    for row in gl.studies.error_stages(device, layer, formats=["fp32", "fp16"]).itertuples():
        sizes = gl.explain(layer.a, layer.b, device=device, dtype=row.format).table
        sizes = sizes.set_index("stage").normwise
        assert row.input_rounding == pytest.approx(sizes["operands"])
        assert row.arithmetic == pytest.approx(sizes["unit"])


def test_a_layers_stages_never_name_one_fp8_format_and_use_another():
    layer = gl.studies.load_layer(None, sample_work=1e5)
    table = gl.studies.error_stages("mi300", layer, formats=["float8_e5m2", "float8_e5m2fnuz"])
    assert table.format.tolist() == ["float8_e5m2fnuz"]
    assert table.attrs["not_run"] == [("mi300 (emulated)", "float8_e5m2")]


@pytest.mark.parametrize(
    "margin", [1024, -1e308, 10**400, np.inf, np.nan, "1"], ids="{!r:.8}".format
)
def test_a_margin_out_of_range_is_refused(margin):
    with pytest.raises(gl.InputError, match="from -256 to 256"):
        gl.quantize([7.0], "e4m3", margin=margin)
    with pytest.raises(gl.InputError, match="from -1023 to 1023"):
        gl.studies.delayed_scaling("h100", steps=1, margins=[margin])


def test_a_margin_may_be_too_large_for_a_power_in_its_own_type():
    margin = np.float16(20)
    assert gl.quantize([7.0], "e4m3", margin=margin).scale == 7 / 448 * 2**20
    table = gl.studies.delayed_scaling("h100", steps=1, margins=[0, margin])
    assert set(table.scale_result / table.scale_result[0]) == {1, 2.0**-20}


def test_no_default_or_table_rests_on_numpys_vector_functions(monkeypatch):
    """The last bit of these differs with AVX-512. `**` cannot be replaced, so it is checked."""
    for name in ("exp", "power", "polyfit"):
        monkeypatch.setattr(np, name, None)
    assert activate(np.zeros(1), "gelu", np.zeros(1)) == activate(np.zeros(1), "silu") == 0
    table = gl.studies.error_sweep("ieee", formats="fp32", lengths=[256, 512], size=2)
    assert gl.studies.growth_exponents(table).notna().all()
    steps = gl.studies.ulp_distribution("h100", formats="fp16", inputs="ill-conditioned").ulps
    for i, step in enumerate(steps):  # each is the float64 nearest to 2 ** (i / 2 - 3)
        below, above = (Fraction(step) + Fraction(np.spacing(step)) / d for d in (-2, 2))
        assert below**2 < Fraction(2) ** (i - 6) < above**2
