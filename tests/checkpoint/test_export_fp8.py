"""Exports with FP8 weights, alone and beside NVFP4."""

import json

import pytest
import torch
from exports import LAYOUTS, edited_copy, rewrite, static_scales, tensors_in

import minite

BATCH = [[5, 9, 200, 7], [1, 2]], [[3, 4, 250], [8, 8, 8, 6]]
DOWN = "model.layers.0.mlp.down_proj"
MIXED = "nvfp4,down_proj:weights=fp8"


def log_probs(model):
    return torch.cat(model.log_probs(*BATCH)).detach().cpu()


@pytest.mark.parametrize(
    ("layout", "family", "recipe"),
    [
        ("modelopt", "qwen2", "fp8,keep_bf16=layers.1.mlp"),
        ("compressed-tensors", "qwen3", "fp8"),
        ("compressed-tensors", "qwen3", MIXED),
        ("compressed-tensors", "qwen3_moe", "fp8"),
        ("compressed-tensors", "qwen3_moe", "w4a16,layers.0.mlp.experts:weights=fp8"),
    ],
)
def test_an_fp8_export_loads_with_the_same_bits(
    tiny_folder, tmp_path, device, layout, family, recipe
):
    source = tiny_folder(family)
    summary = minite.export(
        source, tmp_path, layout, recipe, input_amax=static_scales(source), device=device
    )
    online, loaded = (minite.Model.from_pretrained(f, recipe, device) for f in (source, tmp_path))
    assert summary["layers"]["w8a8"] and loaded.recipe == online.recipe
    assert torch.equal(log_probs(loaded), log_probs(online))
    assert minite.verify(tmp_path, source, device).faults == []

    served = minite.Model.from_pretrained(tmp_path, device=device)
    ours, theirs = (model.packed().linear_layers() for model in (online, served))
    assert all(theirs[name]["weights"] == ours[name]["weights"] for name in ours)
    assert log_probs(served).isfinite().all()


@pytest.mark.parametrize(("layout", "shape"), [(LAYOUTS[0], (128,)), (LAYOUTS[1], (128, 1))])
def test_fp8_rows_are_stored_as_engines_read_them(tiny_folder, tmp_path, layout, shape):
    weight, out = torch.zeros(128, 272), tmp_path / "out"
    weight[0, :3] = torch.tensor([896, -3, 2**-8])
    source = edited_copy(tiny_folder(), tmp_path / "source", {f"{DOWN}.weight": weight})
    minite.export(source, out, layout, "fp8")
    stored = tensors_in(out)
    codes, scales = stored[f"{DOWN}.weight"], stored[f"{DOWN}.weight_scale"]
    assert (codes.dtype, scales.dtype, scales.shape) == (torch.float8_e4m3fn, torch.float32, shape)
    assert codes[0, :3].float().tolist() == [448, -1.5, 2**-9]
    assert scales.flatten()[:2].tolist() == pytest.approx([2, 1])

    (out / "minite.json").unlink()
    assert str(minite.Model.from_pretrained(out).recipe) == "fp8"
    assert minite.verify(out, source).faults == []
    rewrite(out, {f"{DOWN}.weight_scale": scales * 2})
    assert "2 times the model's" in minite.verify(out, source).faults[0].cause
    rewrite(out, {f"{DOWN}.weight": torch.full((128, 272), torch.nan).to(codes.dtype)})
    with pytest.raises(minite.InputError, match=r"down_proj\.weight holds NaN"):
        minite.Model.from_pretrained(out)


def test_fp8_changes_layout_without_loss(tiny_folder, tmp_path):
    minite.export(tiny_folder(), tmp_path / "a", "modelopt", "fp8")
    minite.export(tmp_path / "a", tmp_path / "b", "compressed-tensors")
    first, second = (minite.Model.from_pretrained(tmp_path / name) for name in "ab")
    assert torch.equal(log_probs(first), log_probs(second))


@pytest.mark.parametrize(("family", "recipe"), [("qwen3", MIXED), ("qwen3_moe", "fp8")])
def test_what_modelopt_cannot_hold_of_fp8_is_refused(tiny_folder, tmp_path, family, recipe):
    source, out, advice = tiny_folder(family), tmp_path / "out", "Use the format compressed-tensors"
    with pytest.raises(minite.InputError, match=advice):
        minite.export(source, out, "modelopt", recipe)
    with pytest.raises(minite.InputError, match=advice):
        minite.packed_weights(minite.Model.from_pretrained(source, recipe))
    minite.export(source, tmp_path / "other", "compressed-tensors", recipe)
    with pytest.raises(minite.InputError, match=advice):
        minite.export(tmp_path / "other", out, "modelopt")
    assert not out.exists()


def test_experts_half_in_fp8_are_refused(tiny_folder, tmp_path):
    with pytest.raises(minite.InputError, match="down_proj as FP8"):
        minite.export(tiny_folder("qwen3_moe"), tmp_path, "compressed-tensors", MIXED)


def test_a_mix_with_fp8_keeps_its_stored_weights_under_any_recipe(tiny_folder, tmp_path):
    minite.export(tiny_folder(), tmp_path, "compressed-tensors", MIXED)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    formats = [part["format"] for part in (settings, *settings["config_groups"].values())]
    assert formats == ["mixed-precision", "nvfp4-pack-quantized", "float-quantized"]
    with pytest.warns(UserWarning, match="will run as stored, with weights=fp8"):
        loaded = minite.Model.from_pretrained(tmp_path, "nvfp4")
    online = minite.Model.from_pretrained(tiny_folder(), MIXED)
    assert torch.equal(log_probs(loaded), log_probs(online))
    with pytest.raises(minite.InputError, match="would quantise again"):
        minite.Model.from_pretrained(tmp_path, "fp8")
