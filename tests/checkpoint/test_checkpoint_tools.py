"""Checkpoints against the real compressed-tensors and nvidia-modelopt packages, if installed."""

import copy
import json

import pytest
import torch
from exports import decode, static_scales, tensors_in
from transformers import AutoModelForCausalLM

import minite

CALIBRATION = torch.arange(3, 131).view(2, 64)


def assert_same_inputs(theirs, ours):
    """Both round a layer's input alike, saturation included."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    for name, amax in ours.input_amax.items():
        layer = theirs.get_submodule(name)
        x = torch.randn(1, 32, layer.in_features) * amax / 2
        wanted = forward_quantize(layer, x, "input", layer.quantization_scheme.input_activations)
        found = minite.quantize(x, "tensor", rule=ours.recipe.rule, amax=amax).dequantize()
        assert torch.isclose(found, wanted, rtol=1e-5).float().mean() > 0.995


def our_weights(folder, recipe):
    """What training multiplies by, from the packed store."""
    store = minite.Model.from_pretrained(folder, recipe).packed()
    weights = {}
    for name, policy in store.linear_layers().items():
        if policy["weights"] == "nvfp4":
            codes, scales, multipliers = store.read_codes(name)
            parts = {"weight": codes, "weight_scale": scales.view(torch.float8_e4m3fn)}
            parts["weight_scale_2"] = multipliers[:, None]
            weights[name] = decode({f"x.{key}": part for key, part in parts.items()}, "x")
        elif policy["weights"] == "fp8":
            codes, _, multipliers = store.read_codes(name)
            weights[name] = codes.view(torch.float8_e4m3fn).float() * multipliers[:, None]
    return weights


@pytest.mark.parametrize(
    "recipe",
    ["nvfp4", "w4a16,rule=max", "nvfp4,o_proj:activations=bf16", "fp8", "nvfp4,o_proj:weights=fp8"],
)
def test_compressed_tensors_reads_our_export(tiny_folder, tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    source = tiny_folder()
    minite.export(source, tmp_path, "compressed-tensors", recipe, input_amax=static_scales(source))
    theirs, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()), info
    theirs(CALIBRATION)  # The first call decompresses the weights.
    for name, weight in our_weights(source, recipe).items():
        found = theirs.get_submodule(name).weight.float()
        torch.testing.assert_close(found, weight, rtol=2**-7, atol=0)
    assert_same_inputs(theirs, minite.Model.from_pretrained(tmp_path))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_modelopt_reads_our_export(tiny_folder, tmp_path, family):
    pytest.importorskip("modelopt")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    from minite.model.layouts import stored_layers

    source = tiny_folder(family)
    minite.export(source, tmp_path, "modelopt", input_amax=static_scales(source))
    stored, masters = tensors_in(tmp_path), minite.Model.from_pretrained(source).state_dict()

    def their_weight(layer, shape):
        scales = {"scale": stored[f"{layer}.weight_scale"], "block_sizes": {-1: 16}}
        packed = NVFP4QTensor(torch.Size(shape), torch.float32, stored[f"{layer}.weight"])
        return packed.dequantize(double_scale=stored[f"{layer}.weight_scale_2"], **scales)

    for name, weight in our_weights(source, "nvfp4").items():
        shape = masters.get(name, weight).shape
        theirs = torch.cat([their_weight(*item) for item in stored_layers(name, shape).items()])
        torch.testing.assert_close(theirs, weight, rtol=1e-6, atol=0)
    own, config = (
        json.loads((tmp_path / f).read_text()) for f in ("hf_quant_config.json", "config.json")
    )
    assert convert_hf_quant_config_format(own) == config["quantization_config"]


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
def test_we_read_what_compressed_tensors_writes(tiny_folder, tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    theirs = AutoModelForCausalLM.from_pretrained(tiny_folder(), dtype=torch.bfloat16)
    ignore = ["lm_head", "re:.*layers.0.mlp.*"]
    apply_quantization_config(
        theirs, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore)
    )
    # Observing is llm-compressor's part. Here q, k and v each get a scale of their own.
    layers = {n: m for n, m in theirs.named_modules() if hasattr(m, "quantization_scheme")}
    scales = static_scales(tiny_folder())
    for name, layer in layers.items():
        outer = generate_gparam(*layer.weight.detach().aminmax())
        ranges = layer.weight.detach().unflatten(1, (-1, 16)).aminmax(dim=2)
        block_scales, _ = calculate_qparams(*ranges, layer.quantization_scheme.weights, outer)
        layer.weight_global_scale.data, layer.weight_scale.data = outer, block_scales
        if preset == "NVFP4":
            layer.input_global_scale.data = generate_gparam(*torch.tensor([0, scales[name]]))
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    stored = tensors_in(tmp_path)
    for name, weight in our_weights(tmp_path, None).items():
        torch.testing.assert_close(weight, decode(stored, name), rtol=1e-6, atol=0)
    ours = minite.Model.from_pretrained(tmp_path)
    assert len(ours.input_amax) == (len(layers) if preset == "NVFP4" else 0)
    assert_same_inputs(theirs, ours)
    assert all("unshared" in f.cause for f in minite.verify(tmp_path, tiny_folder()).faults)


def test_we_read_fp8_dynamic_as_compressed_tensors_writes_it(tiny_folder, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    theirs = AutoModelForCausalLM.from_pretrained(tiny_folder(), dtype=torch.bfloat16)
    config = QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(theirs, config)
    for layer in (m for m in theirs.modules() if hasattr(m, "quantization_scheme")):
        layer.weight_scale.data = layer.weight.detach().abs().amax(1, keepdim=True) / 448
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert str(minite.Model.from_pretrained(tmp_path).recipe) == "fp8"
    assert minite.verify(tmp_path, tiny_folder()).faults == []


def test_we_read_fp8_as_modelopt_writes_it(tiny_folder, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    source = tiny_folder(architectures=["Qwen3ForCausalLM"])
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    settings = copy.deepcopy(quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG)
    quantization.quantize(theirs, settings, lambda model: model(CALIBRATION))
    export_hf_checkpoint(theirs, export_dir=tmp_path / "theirs")
    assert minite.verify(tmp_path / "theirs", source).faults == []
    minite.export(source, tmp_path / "ours", "modelopt", "fp8")
    ours, wanted = (
        {name: (t.dtype, t.shape) for name, t in tensors_in(tmp_path / side).items()}
        for side in ("ours", "theirs")
    )
    assert ours == wanted


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("preset", ["NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG"])
def test_we_read_what_modelopt_writes(tiny_folder, tmp_path, family, preset):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    source = tiny_folder(family, architectures=[f"Qwen3{'Moe' * ('moe' in family)}ForCausalLM"])
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    settings = copy.deepcopy(getattr(quantization, preset))
    quantization.quantize(theirs, settings, lambda model: model(CALIBRATION))
    export_hf_checkpoint(theirs, export_dir=tmp_path)

    ours = minite.Model.from_pretrained(tmp_path)
    assert ours.recipe.activations == ("bf16" if "A16" in preset else "nvfp4")
    stored, name = tensors_in(tmp_path), "model.layers.1.self_attn.k_proj"
    assert torch.equal(our_weights(tmp_path, None)[name], decode(stored, name))
    assert minite.verify(tmp_path, source).faults == []
