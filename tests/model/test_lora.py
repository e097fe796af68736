"""Adapters on a frozen base, against a merged model, float64 and PEFT."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import minite
from minite import InputError, LoraOptions, Model
from minite._native.formats import merge_adapter
from minite.diagnosis.transformers_learner import TransformersLearner
from minite.model.layouts import layer_of

PROMPTS = [[3, 4, 5, 6], [7, 8]]
RESPONSES = [list(range(20, 50)), list(range(90, 115))]
MIXED = {"family": "qwen3_moe", "mlp_only_layers": [0], "tie_word_embeddings": False}


def adapted(folder, recipe="nvfp4", device="cpu", **options):
    """A model whose adapters change its weights by about a third."""
    lora = LoraOptions(**{"rank": 5, "alpha": 10} | options)
    model = Model.from_pretrained(folder, recipe, device, lora=lora)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("lora_B"):
                parameter.copy_(0.12 * torch.randn(parameter.shape))
    return model


def scores(model):
    return torch.cat(model.log_probs(PROMPTS, RESPONSES))


def error(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


@pytest.mark.parametrize("shape", [(700, 512), (3, 48, 32)])
@pytest.mark.parametrize("rank", [1, 256])
def test_a_merge_has_the_same_bits_in_any_order_and_on_any_device(device, shape, rank):
    base = torch.randn(shape).bfloat16()
    a, b = torch.randn(*shape[:-2], rank, shape[-1]), torch.randn(*shape[:-1], rank)
    if rank == 256:  # The largest sums that there are.
        a, b = (1.99 - x.abs() / 50 for x in (a, b))
    merged = merge_adapter(base, a, b, scale=0.37)
    assert error(merged, base.double() + 0.37 * b.double() @ a.double()) < 2**-7
    order = torch.randperm(rank)
    moved = (x.to(device) for x in (base, a[..., order, :], b[..., order]))
    assert torch.equal(merge_adapter(*moved, scale=0.37).cpu(), merged)
    assert torch.equal(merge_adapter(base, a, 0 * b, scale=0.37), base)
    b[..., 0, 0] = torch.nan
    assert merge_adapter(base, a, b, scale=0.37)[..., 0, :].isnan().all()


def test_new_adapters_change_nothing_and_are_all_that_trains(tiny_folder, device):
    model = Model.from_pretrained(tiny_folder(**MIXED), device=device, lora=4)
    plain = Model.from_pretrained(tiny_folder(**MIXED), device=device)
    assert torch.equal(scores(model), scores(plain))
    scores(model).sum().backward()
    for name, parameter in model.named_parameters():
        trains = "_lora_" in name
        assert parameter.dtype == (torch.float32 if trains else torch.bfloat16)
        assert parameter.requires_grad == (parameter.grad is not None) == trains
    assert model.memory()["learner_copy_bytes"] == 0


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8,kv_cache=fp8"])
def test_decoding_has_no_gap_after_an_optimiser_step(tiny_folder, device, recipe):
    model = adapted(tiny_folder(**MIXED), recipe, device)
    sampler, before = minite.Sampler(model), scores(model)
    sampler.generate(PROMPTS, max_new_tokens=2)
    before.sum().backward()
    torch.optim.AdamW(model.parameters(), 1e-2, fused=True).step()
    answers = sampler.generate(PROMPTS, max_new_tokens=12, ignore_eos=True)
    learner = model.log_probs(PROMPTS, [answer.tokens for answer in answers])
    assert all(x.cpu().equal(one.log_probs.cpu()) for x, one in zip(learner, answers, strict=True))
    assert not torch.equal(scores(model), before)


@pytest.mark.parametrize(
    ("recipe", "limit"),
    [
        ("bf16", 0.02),
        ("nvfp4,backward=bf16", 0.03),
        ("nvfp4,backward=dequantized", 0.02),
        ("nvfp4,backward=fp8", 0.08),  # The merged model's weight gradient is in FP8 too.
    ],
)
def test_gradients_follow_from_those_of_the_merged_model(
    tiny_folder, tmp_path, device, recipe, limit
):
    model = adapted(tiny_folder(**MIXED), recipe, device)
    model.recompute = "fp8" in recipe
    model.save_pretrained(tmp_path)
    full = Model.from_pretrained(tmp_path, recipe, device)
    for _ in range(2):  # They add up.
        ours, theirs = scores(model), scores(full)
        assert torch.equal(ours, theirs)
        (ours.sum() + theirs.sum()).backward()
    factors = {n: p for n, p in model.named_parameters() if p.requires_grad}
    for name, weight in full.named_parameters():
        if "_proj" in name:
            a, b = (factors.pop(f"{layer_of(name)}_lora_{letter}") for letter in "AB")
            assert error(a.grad, 2 * b.mT @ weight.grad) < limit, name
            assert error(b.grad, 2 * weight.grad @ a.mT) < limit, name
    assert not factors


@pytest.mark.parametrize(
    ("config", "targets"),
    [
        ({"family": "qwen2"}, "all"),
        ({"family": "gemma3_text"}, "all"),
        (MIXED, "all"),
        (MIXED, "attention"),
        ({"family": "qwen3_moe"}, "mlp"),
    ],
)
def test_peft_loads_the_adapter(tiny_folder, tmp_path, config, targets):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    # With every expert in use, no last bit decides between two of them.
    folder = tiny_folder(
        **config, **{"num_experts_per_tok": 8} if "moe" in config["family"] else {}
    )
    model = adapted(folder, "bf16", targets=targets)
    model.save_adapter(tmp_path)
    ours = model.logits(PROMPTS[:1], RESPONSES[:1])[0]

    def logits(module):
        return module(torch.tensor([PROMPTS[0] + RESPONSES[0]])).logits[0, 3:-1]

    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert error(ours, logits(base)) > 0.1
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    assert error(ours, logits(theirs)) < 0.02
    merged = theirs.merge_and_unload().state_dict()
    assert all(error(weight, merged[name]) < 0.005 for name, weight in model.weights().items())
    learner = TransformersLearner.load(tmp_path, torch.device("cpu")).module.state_dict()
    assert all(torch.equal(weight, learner[name]) for name, weight in model.weights().items())
    if not model.config.sparse_layers:
        alone = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        assert error(ours, logits(alone)) < 0.02


def test_every_way_out_holds_the_codes_that_were_trained(tiny_folder, tmp_path, device):
    model = adapted(tiny_folder(**MIXED), "w4a16", device)
    model.save_adapter(tmp_path / "adapter")
    minite.export(model, tmp_path / "from-memory")
    minite.export(tmp_path / "adapter", tmp_path / "from-files", recipe="w4a16")
    minite.export(tmp_path / "adapter", tmp_path / "merged", "bf16")
    assert not minite.verify(tmp_path / "from-memory", tmp_path / "adapter").faults
    others = [copy.deepcopy(model), model.with_recipe("w4a16")]
    others[0].merge_adapters()
    for name in ("adapter", "from-memory", "from-files", "merged"):
        others.append(Model.from_pretrained(tmp_path / name, "w4a16", device))
    others.append(Model.from_pretrained(tmp_path / "adapter", "w4a16", device, lora=model.lora))
    assert all(torch.equal(scores(other), scores(model)) for other in others)
    torch.testing.assert_close(others[-1].state_dict(), model.state_dict(), rtol=0, atol=0)
    exported = {}
    for file in (tmp_path / "from-files").glob("*.safetensors"):
        exported |= load_file(file)
    pushed = {name: tensor.cpu() for name, tensor in minite.packed_weights(model)}
    assert pushed.keys() == exported.keys()
    assert all(torch.equal(x.float(), exported[name].float()) for name, x in pushed.items())
    assert minite.tensor_stats(model) == minite.tensor_stats(others[-2])


def test_an_adapter_finds_its_base_and_refuses_another(tiny_folder, tmp_path, monkeypatch):
    base = shutil.copytree(tiny_folder(), tmp_path / "a/base")
    model = adapted(base)
    model.save_adapter(tmp_path / "a/adapter")
    adapter, base = (tmp_path / "a").rename(tmp_path / "b") / "adapter", tmp_path / "b/base"
    assert torch.equal(scores(Model.from_pretrained(adapter)), scores(model))
    with pytest.raises(InputError, match="holds the model"):
        minite.export(adapter, base, "bf16", overwrite=True)

    weights = {name: x.clone() for name, x in load_file(base / "model.safetensors").items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="are not those that it was trained on"):
        Model.from_pretrained(adapter)
    shutil.rmtree(base)
    with pytest.raises(InputError, match=r"no longer in .*MINITE_LORA_BASE"):
        Model.from_pretrained(adapter)
    monkeypatch.setenv("MINITE_LORA_BASE", str(tiny_folder()))
    assert torch.equal(scores(Model.from_pretrained(adapter)), scores(model))


def test_a_downloaded_base_is_named_as_on_the_hub(tiny_folder, tmp_path):
    snapshot = shutil.copytree(tiny_folder(), tmp_path / "models--some--model/snapshots/abc123")
    adapted(snapshot).save_adapter(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/model", "abc123")


def test_bad_uses_are_refused(tiny_folder, tmp_path):
    model = adapted(tiny_folder())
    model.save_adapter(tmp_path)
    for message, action in {
        "lora.rank must be at most 256": lambda: Model.from_pretrained(tmp_path, lora=257),
        "masters=False": lambda: Model.from_pretrained(tmp_path, lora=4, masters=False),
        "adapters of lora.rank=5 lora.alpha=10": lambda: Model.from_pretrained(tmp_path, lora=4),
        "has no adapters": lambda: Model.from_pretrained(tmp_path).save_adapter(tmp_path),
        "holds a whole model": lambda: model.save_adapter(tiny_folder()),
        "holds an adapter": lambda: model.save_pretrained(tmp_path),
        "is random": lambda: Model.from_config("tiny", lora=4).save_adapter(tmp_path),
    }.items():
        with pytest.raises(InputError, match=message):
            action()
    assert copy.deepcopy(model).base == model.base
    model.model.norm.weight.add_(1)
    for changed in (model, copy.deepcopy(model)):
        with pytest.raises(InputError, match="was changed after loading"):
            changed.save_adapter(tmp_path)
    model.requires_grad_()
    with pytest.raises(ValueError, match="must stay frozen"):
        scores(model).sum().backward()

    file = tmp_path / "adapter_model.safetensors"
    save_file({name: x.clone() for name, x in [*load_file(file).items()][1:]}, file)
    with pytest.raises(InputError, match=r"lacks base_model\.model"):
        Model.from_pretrained(tmp_path)
    (tmp_path / "lora.json").unlink()
    with pytest.raises(InputError, match="merge_and_unload"):
        Model.from_pretrained(tmp_path)
