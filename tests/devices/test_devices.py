import pytest

import gemmlab as gl
from gemmlab.devices.registry import PROFILES, packaged_devices

from support import GPUS


def test_the_table_lists_every_profile():
    table = gl.devices()
    assert set(table.profile) >= {*GPUS, "ieee"}
    assert "matches hardware" not in table.set_index("profile").evidence["mi250"]
    recorded, modelled = table.set_index("profile").evidence["b200"].split("; ")
    assert recorded.endswith("mxfp4, nvfp4") and modelled.endswith("mxfp8, mxfp6")


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("H200", "h100"),
        ("a2", "a100"),
        ("Ada", "l40s"),
        ("RTX 4090", "l40s"),
        ("NVIDIA GeForce RTX-4090", "l40s"),
        ("MI300X", "mi300"),
        ("GFX942", "mi300"),
    ],
)
def test_aliases(alias, name):
    assert gl.device(alias).name == name


def test_every_alias_and_title_finds_its_own_profile():
    for device in packaged_devices().values():
        for alias in (device.name, *device.profile.aliases):
            assert gl.device(alias) is device


def test_a_varied_profile_runs_and_is_labelled_assumed(tmp_path):
    path = tmp_path / "wide.yaml"
    text = (PROFILES / "h100.yaml").read_text()
    path.write_text(text.replace("alignment_bits: 25", "alignment_bits: 26"))
    result = gl.mma([-8192, -0.5, -0.25, -0.125], [1024, 1, 1, 1], 2**23, device=path, dtype="fp16")
    assert (result.values, result.evidence) == (-0.875, "assumed")
    assert gl.device(path).sha256 != gl.device("h100").sha256


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("block: 16", "blok: 16", "line 11: unknown key 'blok': did you mean block"),
        ("block: 16", "block: 1000", "line 8: units: block must be from 1 to 64"),
        ("[tf32]", "[float32]", "cannot take float32"),
        ("format_version: 1", "format_version: 99", "line 1: format_version is '99'"),
        ("name: h100", "name: ../h100", "line 2: name"),
    ],
)
def test_an_invalid_profile_names_the_line(tmp_path, old, new, message):
    path = tmp_path / "bad.yaml"
    path.write_text((PROFILES / "h100.yaml").read_text().replace(old, new))
    with pytest.raises(gl.InputError, match=message):
        gl.device(path)


def varied(tmp_path, text):
    (tmp_path / "v.yaml").write_text(f"base: Hopper\nname: what-if\ntitle: What if\n{text}\n")
    return gl.device(tmp_path / "v.yaml")


def test_a_variation_changes_only_what_it_names(tmp_path):
    device = varied(
        tmp_path,
        "vary:\n- {formats: fp16, alignment_bits: 26}\n- {formats: [e4m3], result_bits: 23}\n"
        "library: {tf32_conversion: toward_zero}",
    )
    operands = [-8192, -0.5, -0.25, -0.125], [1024, 1, 1, 1], 2**23
    found = [gl.mma(*operands, device=device, dtype=dtype) for dtype in ("fp16", "bf16")]
    assert [(r.values, r.evidence) for r in found] == [(-0.875, "assumed"), (-0.75, "assumed")]
    assert gl.matmul([1 + 3 * 2.0**-12], [1], dtype="tf32", device=device).values == 1
    mixed = gl.mma([1], [1], dtype=("e4m3", "e5m2"), device=device)
    assert mixed.plan["unit"]["result_bits"] == 13 and device.recipes == gl.device("h100").recipes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vary: {alignment_bits: 99}", "entry 1: the float32 unit of .*from 2 to 40"),
        ("vary: {formats: fp4, block: 8}", "h100 has no such unit for float4"),
        ("vary: {formats: fp16}", "changes nothing"),
        ("vary: {alignment: 16}", "line 4: unknown key 'alignment': did you mean alignment_bits"),
        ("vary: {formats: bf16, rule: exact_sum}", "block must be from 1 to 8"),
        ("units: []", "line 4: unknown key 'units'"),
    ],
)
def test_an_invalid_variation_says_why(tmp_path, text, message):
    with pytest.raises(gl.InputError, match=message):
        varied(tmp_path, text)


@pytest.mark.parametrize(
    ("changes", "alignment", "width"),
    [
        ("{formats: [e4m3, e5m2], alignment_bits: 18}", 18, 18),
        ("{alignment_bits: 30}", 30, 23),
        ("{alignment_bits: 10}", 10, 10),
        ("[{alignment_bits: 30}, {alignment_bits: 16}]", 16, 16),
        ("{alignment_bits: 18, result_bits: 13}", 18, 13),
        ("[{result_bits: 13}, {alignment_bits: 18}]", 18, 13),
    ],
)
def test_a_short_accumulator_follows_its_alignment_unless_it_is_given(
    tmp_path, changes, alignment, width
):
    device = varied(tmp_path, f"format_version: 1\nvary: {changes}")
    result = gl.mma([1, 2.0**-8], [1, 2.0**-8], dtype="e4m3", device=device)
    unit = result.plan["unit"]
    assert (unit["alignment_bits"], unit["result_bits"]) == (alignment, width)
    assert result.values == 1 + 2.0**-16 * (width >= 16)
    if "result_bits" not in changes:
        assert gl.mma([1], [1], dtype="fp16", device=device).plan["unit"]["result_bits"] == 23
