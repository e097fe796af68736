"""Mixtures of experts: against transformers, without a gap, and under routing replay."""

import json
import shutil

import pytest
import torch
from oracle import mixed_batch, reference_log_probs
from parity import CORE, OTHERS, check_no_gap, prompts_of
from safetensors.torch import load_file, save_file
from torch.nn.functional import cosine_similarity
from transformers import AutoModelForCausalLM

import minite

WIDE = {
    "hidden_size": 1152,
    "moe_intermediate_size": 272,
    "num_experts": 32,
    "num_experts_per_tok": 8,
}
MISSING = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture
def load(tiny_folder, device):
    def load(recipe="nvfp4", **changes):
        sizes = (WIDE if device == "cuda" else {}) | changes
        return minite.Model.from_pretrained(tiny_folder("qwen3_moe", **sizes), recipe, device)

    return load


def flat_gradient(model, batch):
    parts = torch.autograd.grad(torch.cat(model.log_probs(*batch)).sum(), list(model.parameters()))
    return torch.cat([part.flatten() for part in parts]).double()


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("bf16", {"norm_topk_prob": True}),
        ("bf16", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("bf16,backend=vendor", {"num_hidden_layers": 3, "decoder_sparse_step": 2}),
    ],
)
def test_bf16_matches_transformers(tiny_folder, device, recipe, changes):
    folder = tiny_folder("qwen3_moe", **changes)
    model = minite.Model.from_pretrained(folder, recipe, device)
    reference = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).to(device)
    chosen, layers = [], model.config.sparse_layers
    for index in layers:
        router = reference.model.layers[index].mlp.gate
        router.register_forward_hook(lambda _, __, out: chosen.append(out[2][:-1]))
    batch = mixed_batch()
    expected = reference_log_probs(reference, *batch, 1.0)
    routes = [
        torch.stack(chosen[i : i + len(layers)], 1) for i in range(0, len(chosen), len(layers))
    ]

    # BF16 tips a few close choices, so the gradients are compared on the reference's routes.
    assert (torch.cat(model.log_probs(*batch)) - expected).abs().median() < 0.015
    got = torch.cat(model.log_probs(*batch, routes=routes))
    assert model.routing_statistics()["rerouted_share"] < 0.05
    assert (got - expected).abs().mean() < 0.015
    weights = torch.randn_like(got)
    (got @ weights).backward()
    (expected @ weights).backward()
    for name, wanted in reference.named_parameters():
        miss = model.get_parameter(name).grad - wanted.grad
        assert miss.norm() < 0.04 * wanted.grad.norm(), name


def test_converted_experts_match_transformers(tiny_folder, device):
    model = AutoModelForCausalLM.from_pretrained(
        tiny_folder("qwen3_moe"), dtype=torch.float32, experts_implementation="eager"
    )
    theirs = model.model.layers[0].mlp.experts.to(device)
    ours = minite.nn.Experts(8, 128, 48, device, recipe="bf16")
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(50, 128, device=device, requires_grad=True)
    weights, chosen = torch.rand(50, 7, device=device).topk(2)
    results = []
    for experts in (ours, theirs):
        out = experts(x, chosen, weights.requires_grad_())
        leaves = [x, weights, *experts.parameters()]
        results.append([out, *torch.autograd.grad(out, leaves, x.detach().flip(0))])
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("recipe", CORE + OTHERS)
def test_every_zero_gap_recipe_has_no_gap(load, recipe):
    model = load(recipe)
    if model.recipe.activation_outer == "static":
        model.calibrate(prompts_of([40]))
    check_no_gap(minite.Sampler(model), prompts_of([1, 17, 65, 130]), n=3, max_new_tokens=8)


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4", "nvfp4,backward=fp8"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_ties_send_every_token_to_the_lowest_experts(load, recipe, top_k):
    model = load(recipe, num_experts_per_tok=top_k)
    for layer in model.model.layers:
        layer.mlp.gate.weight.detach().zero_()
    prompts = prompts_of([3, 300])
    done = check_no_gap(minite.Sampler(model), prompts, max_new_tokens=5, keep_routes=True)
    assert torch.equal(done[0].routes[2:], torch.arange(top_k).int().expand(5, 2, top_k))
    figures, count = model.routing_statistics(), model.config.num_experts
    assert figures == {"expert_load_max": count / top_k, "experts_unused_share": 1 - top_k / count}
    torch.cat(model.log_probs(prompts, [one.tokens for one in done])).sum().backward()
    grad = model.model.layers[0].mlp.experts.gate_up_proj.grad
    assert grad[0].any() and grad.isfinite().all() and not grad[top_k:].any()


def test_no_gap_between_pairs_of_equal_experts_after_steps(load):
    model = load(num_experts_per_tok=3)
    model.recompute = True
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    sampler, prompts = minite.Sampler(model), prompts_of([5] * 70)
    for _ in range(2):
        for layer in model.model.layers:
            router = layer.mlp.gate.weight.detach()
            router[1::2] = router[::2]
        done = check_no_gap(sampler, prompts, max_new_tokens=6)
        torch.cat(model.log_probs(prompts, [one.tokens for one in done])).sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("mode", "least"), [("bf16", 0.99999), ("dequantized", 0.95), ("fp8", 0.99), ("nvfp4", 0.9)]
)
def test_each_backward_mode_with_recompute_stays_near_the_bf16_one(load, mode, least):
    model, batch = load(f"nvfp4,backward={mode}"), mixed_batch()
    model.recompute = True
    assert cosine_similarity(flat_gradient(model, batch), flat_gradient(load(), batch), 0) > least


@pytest.mark.parametrize("mode", ["bf16", "fp8"])
def test_a_second_backward_pass_adds_to_the_experts_gradients(load, mode):
    model, batch = load(f"nvfp4,backward={mode}"), mixed_batch()
    expected = 2 * flat_gradient(model, batch)
    for _ in range(2):
        torch.cat(model.log_probs(*batch)).sum().backward()
    got = torch.cat([master.grad.flatten() for master in model.parameters()])
    assert (got - expected).norm() < 0.03 * expected.norm()


def test_replay_gives_the_learner_the_samplers_experts(load):
    learner, prompts = load("bf16"), prompts_of([1, 40, 100])
    sampler = minite.Sampler(learner.with_recipe("nvfp4"), cache_tokens=320)
    done = sampler.generate(prompts, n=2, max_new_tokens=70, ignore_eos=True, keep_routes=True)
    assert sampler.stats.preemptions
    batch = [prompt for prompt in prompts for _ in range(2)], [one.tokens for one in done]
    routes = [one.routes for one in done]
    for prompt, recorded, scored in zip(
        batch[0], routes, sampler.model.routes(*batch), strict=True
    ):
        assert torch.equal(recorded[:, :-1], scored[:, :-1].cpu())
        assert torch.equal(recorded[len(prompt) - 1 :], scored[len(prompt) - 1 :].cpu())

    def gap(model, **options):
        live = torch.cat(model.log_probs(*batch, **options)).cpu()
        return (live - torch.cat([one.log_probs for one in done])).abs().mean()

    assert gap(sampler.model, routes=routes) == 0
    assert sampler.model.routing_statistics()["rerouted_share"] == 0
    assert gap(learner, routes=routes) < gap(learner)
    assert 0.05 < learner.routing_statistics()["rerouted_share"] < 1


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([], "each response needs its routes"),
        ([torch.zeros(3, 2, 2).int()], r"integer tensor \[2, 2, 2\], got \[3, 2, 2\]"),
        ([torch.full((2, 2, 2), 8)], "from 0 to 7, got 8"),
    ],
)
def test_bad_routes_are_named(tiny_folder, routes, message):
    with pytest.raises(ValueError, match=message):
        minite.Model.from_pretrained(tiny_folder("qwen3_moe")).log_probs(
            [[1]], [[2, 3]], routes=routes
        )


def test_both_layouts_load_and_saving_keeps_the_model(tiny_folder, tmp_path):
    def scores(folder, **options):
        return torch.cat(
            minite.Model.from_pretrained(folder, **options).log_probs([[1]], [range(40)])
        )

    folder = tiny_folder("qwen3_moe")
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(
        tmp_path / "fused", save_original_format=False
    )
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "fused/model.safetensors")
    minite.Model.from_pretrained(tmp_path / "fused").save_pretrained(tmp_path / "saved")
    saved, original = (load_file(f / "model.safetensors") for f in (tmp_path / "saved", folder))
    assert saved.keys() == original.keys() and torch.equal(saved[MISSING], original[MISSING])
    assert torch.equal(scores(tmp_path / "fused", masters=False), scores(folder))
    assert torch.equal(scores(tmp_path / "saved"), scores(folder))


def test_each_expert_has_its_own_outer_scale(load):
    model, name = load("nvfp4,weight_outer=expert"), "model.layers.0.mlp.experts.gate_up_proj"
    master = model.get_parameter(name).detach()
    master[1], master[2] = 0, 50 * master[2]
    codes = model.packed().read_codes(name)[0].view(*master.shape[:2], -1)
    for got, weight in zip(codes, master.bfloat16(), strict=True):
        assert torch.equal(got, minite.quantize(weight, "tensor", rule="fp8_exact").codes)
    assert torch.cat(model.log_probs(*mixed_batch())).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, f"no tensor {MISSING}"),
        ({"moe_intermediate_size": 64}, r"experts.0.gate_proj.weight has shape \[48, 128\]"),
        ({"num_experts_per_tok": 9}, "from 1 to 8, got 9"),
        ({"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
    ],
)
def test_a_bad_checkpoint_is_named(tiny_folder, tmp_path, changes, message):
    folder = shutil.copytree(tiny_folder("qwen3_moe"), tmp_path / "model")
    weights = load_file(tiny_folder("qwen3_moe") / "model.safetensors")
    save_file({k: v for k, v in weights.items() if k != MISSING}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        minite.Model.from_pretrained(folder)


def test_training_logs_load_and_replays_routes(tiny_run, tiny_chat, tiny_folder, tmp_path, cli):
    folder = shutil.copytree(tiny_chat, tmp_path / "moe")
    vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
    shutil.copytree(tiny_folder("qwen3_moe", vocab_size=vocab), folder, dirs_exist_ok=True)
    settings = [*tiny_run, f"model.path={folder}", "steps=2"]
    replay = ["rollout.recipe=w4a16", "rollout.replay_routing=true"]
    for name, changes in (("plain", []), ("replay", replay)):
        assert cli("train", *settings, f"out={tmp_path / name}", *changes)[0] == 0
        last = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        assert last["expert_load_max"] > 1
        assert (last["gap_max_abs"] > 0) == (last.get("rerouted_share", 0) > 0) == bool(changes)
    status, _, message = cli("train", *tiny_run, *replay)
    assert status == 2 and "needs a model with experts" in message


@pytest.mark.parametrize("name", ["linear:16", "experts:4", "moe:200", "sampler:3x4+4"])
def test_each_layer_benchmark_gives_ratios(cli, device, name):
    options = ["--shape", "tiny-moe", "--baseline", "vendor", "--device", device, "--repeats", 1]
    status, out, _ = cli("bench", name, *options, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0 and rows and all(row["speedup"] > 0 for row in rows)
    assert name.startswith("linear") or 2 <= rows[0]["ours_details"]["experts_touched"] <= 8


@pytest.mark.parametrize("expert", [2**32 + 1, -(2**32), 2**31, 8, -1])
def test_a_route_to_no_expert_is_refused(tiny_folder, expert):
    model = minite.Model.from_pretrained(tiny_folder("qwen3_moe"))
    (routes,) = (one.long() for one in model.routes([[1]], [[2, 3]]))
    assert model.log_probs([[1]], [[2, 3]], routes=[routes])[0].isfinite().all()
    routes[1, 0, 1] = expert
    with pytest.raises(ValueError, match=rf"routes.*{expert}"):
        model.log_probs([[1]], [[2, 3]], routes=[routes])
