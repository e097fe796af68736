"""Exports, and reading them back."""

import json
import shutil

import pytest
import torch
from exports import LAYOUTS, decode, edited_copy, rewrite, static_scales, tensors_in

import minite

BATCH = [[5, 9, 200, 7], [1, 2]], [[3, 4, 250], [8, 8, 8, 6]]
MLP = "model.layers.0.mlp"


def log_probs(model):
    return torch.cat(model.log_probs(*BATCH)).detach().cpu()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3", "nvfp4"),
        ("qwen2", "nvfp4,rule=max,weight_block=2d"),
        ("llama", "nvfp4,rule=four_over_six,keep_bf16=layers.0.mlp,o_proj:activations=fp8"),
        ("qwen3", "w4a16"),
        ("qwen3", "nvfp4,activation_outer=static"),
        ("qwen3_moe", "nvfp4"),
        ("qwen3_moe", "nvfp4,keep_bf16=layers.1.mlp.experts"),
    ],
)
def test_an_export_loads_with_the_same_bits(tiny_folder, tmp_path, device, layout, family, recipe):
    source, scales = tiny_folder(family), static_scales(tiny_folder(family))
    minite.export(source, tmp_path, layout, recipe, input_amax=scales, device=device)
    online, loaded = (minite.Model.from_pretrained(f, recipe, device) for f in (source, tmp_path))
    if online.needs_calibration:
        online.input_amax = scales
    assert loaded.recipe == online.recipe and not loaded.has_masters
    for name, policy in online.packed().linear_layers().items():
        if policy["weights"] == "nvfp4":
            pairs = zip(*(m.packed().read_codes(name) for m in (online, loaded)), strict=True)
            assert all(torch.equal(*pair) for pair in pairs), name
    assert torch.equal(log_probs(loaded), log_probs(online))
    assert minite.verify(tmp_path, source, device).faults == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rule", ["max", "four_over_six", "fp8_exact"])
def test_the_stored_values_are_those_of_training(tiny_folder, tmp_path, layout, rule):
    minite.export(tiny_folder(), tmp_path, layout, f"nvfp4,rule={rule}")
    source, stored = tensors_in(tiny_folder()), tensors_in(tmp_path)
    parts = [f"model.layers.1.self_attn.{part}_proj" for part in "qkv"]
    fused = minite.quantize(torch.cat([source[f"{p}.weight"] for p in parts]), "tensor", rule=rule)
    found = torch.cat([decode(stored, part) for part in parts])
    torch.testing.assert_close(found, fused.dequantize(), rtol=1e-6, atol=0)
    if rule == "fp8_exact":
        scales = fused.block_scales.view(torch.float8_e4m3fn).float()
        assert torch.equal(stored[f"{parts[0]}.weight_scale"].float(), 4 * scales[:256])


def test_the_layouts_store_opposite_scales_and_none_is_infinite(tiny_folder, tmp_path):
    weight, zeros = torch.zeros(128, 272), torch.zeros(128, 256)
    weight[0, 0] = 5.25
    down, out = f"{MLP}.down_proj", "model.layers.0.self_attn.o_proj"
    changes = {f"{down}.weight": weight, f"{out}.weight": zeros}
    source = edited_copy(tiny_folder(), tmp_path / "source", changes)
    scales = static_scales(source) | {down: 5.25, out: 0.0}
    wanted = {
        "modelopt": ("weight_scale_2", "input_scale", torch.tensor(1 / 512)),
        "compressed-tensors": ("weight_global_scale", "input_global_scale", torch.tensor([512.0])),
    }
    for layout, (*names, scale) in wanted.items():
        minite.export(source, tmp_path / layout, layout, "nvfp4,rule=max", input_amax=scales)
        (tmp_path / layout / "minite.json").unlink()
        stored = tensors_in(tmp_path / layout)
        assert all(torch.equal(stored[f"{down}.{name}"], scale) for name in names)
        assert all(0 < 1 / stored[f"{out}.{name}"] < torch.inf for name in names)
        assert decode(stored, down)[0, 0] == 5.25 and not decode(stored, out).any()
        model = minite.Model.from_pretrained(tmp_path / layout)
        assert str(model.recipe) == "nvfp4,rule=max,activation_outer=static"
        assert model.input_amax[down] == 5.25 and log_probs(model).isfinite().all()
        assert model.packed().read_codes(down)[2][0] == 1 / 512


@pytest.mark.parametrize(
    ("family", "prefix", "fused"),
    [("qwen3", MLP, None), ("qwen3_moe", f"{MLP}.experts.0", f"{MLP}.experts.gate_up_proj")],
)
def test_separately_scaled_parts_keep_their_scales(tiny_folder, tmp_path, family, prefix, fused):
    minite.export(tiny_folder(family), tmp_path, "modelopt", "w4a16,rule=max")
    stored, changes = tensors_in(tmp_path), {}
    for part, scale in (("gate_proj", 0.5), ("up_proj", 0.125)):
        codes, scales = (stored[f"{prefix}.{part}.{name}"] for name in ("weight", "weight_scale"))
        changes[f"{prefix}.{part}.weight"] = torch.full_like(codes, 0x44)
        changes[f"{prefix}.{part}.weight_scale"] = torch.full(scales.shape, 4.0).to(scales.dtype)
        changes[f"{prefix}.{part}.weight_scale_2"] = torch.tensor(scale)
    rewrite(tmp_path, changes)
    minite.export(tmp_path, tmp_path.with_name(tmp_path.name + "-bf16"), "bf16")
    decoded = tensors_in(tmp_path.with_name(tmp_path.name + "-bf16"))
    assert decoded[f"{prefix}.gate_proj.weight"].eq(4).all()
    assert decoded[f"{prefix}.up_proj.weight"].eq(1).all()

    model = minite.Model.from_pretrained(tmp_path)
    names = [fused] if fused else [f"{prefix}.gate_proj", f"{prefix}.up_proj"]
    multipliers = torch.cat([model.packed().read_codes(name)[2] for name in names])
    assert multipliers[: 2 * len(codes)].tolist() == [0.5] * len(codes) + [0.125] * len(codes)
    torch.testing.assert_close(
        log_probs(model), log_probs(model.with_recipe("bf16")), atol=0.1, rtol=0
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_with_no_tokens_or_only_zeros_get_finite_scales(tiny_folder, tmp_path, layout):
    """Tied routers send every token to experts 0 and 1, and expert 0 passes on zeros alone."""
    stored = tensors_in(tiny_folder("qwen3_moe"))
    zeroed = [name for name in stored if "mlp.gate." in name or "experts.0.up_proj" in name]
    changes = {name: torch.zeros_like(stored[name]) for name in zeroed}
    source, out = edited_copy(tiny_folder("qwen3_moe"), tmp_path / "a", changes), tmp_path / "b"
    minite.export(source, out, layout, input_amax=static_scales(source))
    stored = tensors_in(out)
    outer = [v for k, v in stored.items() if k.endswith(("_2", "input_scale", "global_scale"))]
    assert len(outer) == 2 * 2 * (4 + 8 * 3)
    assert all(scale.isfinite() and (1 / scale).isfinite() for scale in outer)
    assert not decode(stored, f"{MLP}.experts.0.up_proj").any()
    assert torch.cat(minite.Model.from_pretrained(out).logits(*BATCH)).isfinite().all()


def test_the_smallest_block_scale_is_read_exactly(tiny_folder, tmp_path, device):
    weight, down = torch.zeros(128, 272), f"{MLP}.down_proj"
    weight[0, 0], weight[1, :3] = 2688, torch.tensor([6, 3, 1]) / 512
    source = edited_copy(tiny_folder(), tmp_path / "source", {f"{down}.weight": weight})
    minite.export(source, tmp_path / "packed", "modelopt", "w4a16,rule=max")
    (tmp_path / "packed/minite.json").unlink()
    scales = tensors_in(tmp_path / "packed")[f"{down}.weight_scale"].view(torch.uint8)
    assert scales.shape == (128, 17) and scales[1, 0] == 1  # with no padding to a tile
    model = minite.Model.from_pretrained(tmp_path / "packed", device=device)
    assert torch.equal(model.packed().read_codes(down)[1].cpu(), scales)
    minite.export(tmp_path / "packed", tmp_path / "plain", "bf16")
    assert torch.equal(tensors_in(tmp_path / "plain")[f"{down}.weight"].float(), weight)


def test_other_block_scales_change_the_rule_aloud(tiny_folder, tmp_path):
    minite.export(tiny_folder(), tmp_path, "modelopt", "nvfp4,rule=max,keep_bf16=layers.0")
    with pytest.warns(UserWarning, match="need rule=max"):
        loaded = minite.Model.from_pretrained(tmp_path, "nvfp4")
    online = minite.Model.from_pretrained(tiny_folder(), "nvfp4,rule=max,keep_bf16=layers.0")
    assert torch.equal(log_probs(loaded), log_probs(online))
    with pytest.raises(minite.InputError, match="no master weights"):
        minite.Model.from_pretrained(tmp_path, masters=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_precision_is_read_as_it_is_stored(tiny_folder, tmp_path, layout):
    recipe = "nvfp4,keep_bf16=layers.0.mlp,o_proj:activations=bf16"
    minite.export(tiny_folder(), tmp_path, layout, recipe, input_amax=static_scales(tiny_folder()))
    down = tensors_in(tmp_path)[f"{MLP}.down_proj.weight"].float()
    fp8 = {"weight": (down * 256).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(1 / 256)}
    rewrite(tmp_path, {f"{MLP}.down_proj.{name}": tensor for name, tensor in fp8.items()})
    with pytest.warns(UserWarning, match="down_proj cannot run as stored"):
        model = minite.Model.from_pretrained(tmp_path)
    layers = model.packed().linear_layers()
    kinds = [f"{MLP}.down_proj", "model.layers.1.self_attn.o_proj", "model.layers.1.mlp.up_proj"]
    found = [(layers[name]["weights"], layers[name]["activations"]) for name in kinds]
    assert found == [("bf16", "bf16"), ("nvfp4", "bf16"), ("nvfp4", "nvfp4")]
    exact = minite.Model.from_pretrained(tiny_folder(), "bf16")
    assert (log_probs(model) - log_probs(exact)).abs().mean() < 0.5


@pytest.mark.parametrize("tied", [True, False])
def test_the_head_and_rope_survive_training_and_export(tiny_folder, tmp_path, tied):
    rope = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    model = minite.Model.from_pretrained(tiny_folder(tie_word_embeddings=tied, **rope))
    torch.cat(model.log_probs(*BATCH)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.save_pretrained(tmp_path / "trained", max_shard_size=200_000)
    out = tmp_path / "out"
    minite.export(tmp_path / "trained", out)
    stored = tensors_in(out)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == tied
    assert ("lm_head.weight" in stored) != tied
    assert torch.equal(log_probs(minite.Model.from_pretrained(out, "nvfp4")), log_probs(model))

    pushed = dict(minite.packed_weights(model))
    assert pushed.keys() == stored.keys()
    assert all(torch.equal(pushed[name].float(), stored[name].float()) for name in stored)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_transformers_loads_bf16_and_feeds_the_iterator(tiny_folder, tmp_path, family):
    from transformers import AutoModelForCausalLM

    minite.export(tiny_folder(family), tmp_path / "plain", "bf16")
    minite.export(tiny_folder(family), tmp_path / "packed", "compressed-tensors")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    pushed, stored = (
        minite.packed_weights(theirs, "compressed-tensors"),
        tensors_in(tmp_path / "packed"),
    )
    assert all(torch.equal(tensor.float(), stored.pop(name).float()) for name, tensor in pushed)
    assert not stored


def test_one_layout_becomes_the_other_without_loss(tiny_folder, tmp_path):
    minite.export(tiny_folder(), tmp_path / "a", input_amax=static_scales(tiny_folder()))
    minite.export(tmp_path / "a", tmp_path / "b", "compressed-tensors")
    first, second = (minite.Model.from_pretrained(tmp_path / name) for name in "ab")
    assert torch.equal(log_probs(first), log_probs(second))


def test_a_run_exports_with_its_own_recipe_and_prompts(cli, tiny_run, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    assert cli("train", *tiny_run, "recipe=nvfp4,keep_bf16=layers.1.mlp", "steps=1")[0] == 0
    status, printed, _ = cli("export", run, "--out", out, "--json")
    assert (status, json.loads(printed)["layers"]) == (0, {"w4a4": 11, "w4a16": 0, "bf16": 4})
    assert (out / "tokenizer.json").exists() and (out / "chat_template.jinja").exists()
    settings = json.loads((out / "hf_quant_config.json").read_text())["quantization"]
    assert {"lm_head", "model.layers.1.mlp.gate_up_proj"} <= set(settings["exclude_modules"])
    assert cli("verify", out, "--against", run)[0] == 0

    measure = ("gap", "--data", tmp_path / "prompts.jsonl", "--max-new-tokens", 8, "--json")
    own = cli(*measure, "--model", out)
    served = cli(*measure, "--model", run / "model", "--sampler-model", out)
    assert json.loads(own[1])["max_abs"] == 0 < json.loads(served[1])["mean_abs"]


def test_a_run_that_has_lost_its_prompts_is_refused(cli, tiny_run, tmp_path):
    command = ("export", tmp_path / "run", "--out", tmp_path / "out")
    assert cli("train", *tiny_run, "steps=1")[0] == 0
    (tmp_path / "prompts.jsonl").unlink()
    assert "give them with --data" in cli(*command)[2]


def test_an_export_replaces_nothing_unless_told_and_leaves_nothing_half_made(tiny_folder, tmp_path):
    out = tmp_path / "out"
    minite.export(tiny_folder(), out, "bf16")
    with pytest.raises(minite.InputError, match="--overwrite"):
        minite.export(tiny_folder(), out)
    with pytest.raises(minite.InputError, match="holds the model"):
        minite.export(out, tmp_path, overwrite=True)
    broken = {"model.layers.1.mlp.down_proj.weight": torch.full((128, 272), torch.nan)}
    source = edited_copy(tiny_folder(), tmp_path / "source", broken)
    with pytest.raises(minite.InputError, match=r"layers\.1\.mlp\.down_proj\.weight holds NaN"):
        minite.export(source, out, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"out", "source"}
    assert not minite.Model.from_pretrained(out).prepacked
    minite.export(tiny_folder(), out, overwrite=True)
    assert minite.Model.from_pretrained(out).prepacked


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "modelop"], "Did you mean 'modelopt'"),
        (["--recipe", "bf16"], "quantises nothing"),
        (["--recipe", "nvfp4,weight_outer=row"], "neither layout can hold"),
        (["--recipe", "nvfp4,keep_bf16=q_proj"], "one GEMM"),
        (["--recipe", "nvfp4,keep_bf16=typo"], "matches no layer"),
        (["--data", "missing.jsonl"], "does not exist"),
    ],
)
def test_bad_arguments_are_refused(cli, tiny_chat, tmp_path, arguments, message):
    status, _, error = cli("export", tiny_chat, "--out", tmp_path / "out", *arguments)
    assert status == 2 and message in error and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors.index.json", {"weight_map": {"a": "../x"}}, "outside its folder"),
        ("model.safetensors.index.json", {"weight_map": {"a": "/x"}}, "outside its folder"),
        ("pytorch_model.bin", {}, "Pickled weights are never read"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ("hf_quant_config.json", {"quantization": 4}, "damaged"),
    ],
)
def test_other_folders_are_refused(tiny_folder, tmp_path, file, content, message):
    shutil.copy(tiny_folder() / "config.json", tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(minite.InputError, match=message):
        minite.Model.from_pretrained(tmp_path)
