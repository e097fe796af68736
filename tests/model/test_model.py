"""The model's arithmetic in NVFP4, its gradients, and when it repacks."""

import copy

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.profiler import ProfilerActivity, profile

import minite

BATCH = [[5, 6, 7]] * 2 + [[9]], [list(range(20, 60)), [8, 9], list(range(100, 130))]
# For each fused layer of a trace: the step that feeds it, and its parts.
STEPS = {
    "self_attn.qkv_proj": ("input_layernorm", [f"self_attn.{x}_proj" for x in "qkv"]),
    "self_attn.o_proj": ("self_attn.attention", ["self_attn.o_proj"]),
    "mlp.gate_up_proj": ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
    "mlp.down_proj": ("mlp.swiglu", ["mlp.down_proj"]),
}


@pytest.fixture
def load(tiny_folder, device):
    return lambda recipe="nvfp4": minite.Model.from_pretrained(tiny_folder(), recipe, device)


def scores(model, batch=BATCH):
    return torch.cat(model.log_probs(*batch))


def gradient(model, batch=BATCH):
    parts = torch.autograd.grad(scores(model, batch).sum(), list(model.parameters()))
    return torch.cat([part.flatten() for part in parts]).double()


@pytest.mark.parametrize(
    "changes", ["rule=fp8_exact", "rule=max", "rule=four_over_six", "weight_block=2d"]
)
def test_each_nvfp4_layer_of_a_real_model_matches_float64(smollm, device, changes):
    model = minite.Model.from_pretrained(smollm, f"nvfp4,{changes}", device)
    rule, block = model.recipe.rule, model.recipe.weight_block
    # BF16's rounding of the output, and 32 steps of Hopper's FP8 sums, which keep 14 bits.
    bound = 0.004 + (32 * 2**-14 if "FP8 tensor cores" in model.describe() else 0)
    model.packed().set_tracing(True)
    model.logits([[1, 504, 3575]], [[282, 260, 905, 314]])
    trace = dict(model.packed().set_tracing(False))
    for index in range(0, 30, 1 if changes == "rule=fp8_exact" else 11):
        layer = f"model.layers.{index}."
        for step, (source, parts) in STEPS.items():
            weight = torch.cat([model.get_parameter(f"{layer}{part}.weight") for part in parts])
            w = minite.quantize(weight.bfloat16(), "tensor", block, rule).dequantize()
            x = minite.quantize(trace[layer + source], rule=rule).dequantize()
            exact = x.double() @ w.double().T
            assert (trace[layer + step] - exact).norm() < bound * exact.norm(), layer + step


def test_logits_give_the_log_probs(load):
    model = load()
    logits = torch.cat(model.logits(*BATCH)).float().log_softmax(1)
    targets = torch.tensor([token for response in BATCH[1] for token in response])
    torch.testing.assert_close(logits[range(len(targets)), targets], scores(model))
    assert model.logits([[1]], [[]])[0].shape == (0, 300)


@pytest.mark.parametrize("recipe", [f"{name},backward=fp8" for name in ("nvfp4", "w4a8", "fp8")])
def test_recompute_keeps_the_fp8_gradient(load, recipe):
    model = load(recipe)
    expected = gradient(model)
    model.recompute = True
    assert (gradient(model) - expected).norm() < 0.01 * expected.norm()


def test_recompute_and_accumulation_give_the_same_gradient(load):
    model = load()
    expected = gradient(model)
    model.recompute = True
    for prompt, response in zip(*BATCH, strict=True):
        scores(model, ([prompt], [response])).sum().backward()
    got = torch.cat([master.grad.flatten() for master in model.parameters()])
    assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_device_short_of_memory_gives_the_same_gradient(tiny_folder, device, monkeypatch, family):
    ample = minite.Model.from_pretrained(tiny_folder(family), device=device)
    ample.recompute = True
    monkeypatch.setattr("minite.model.store.has_spare_memory", lambda *_: False)
    lean, expected = ample.with_recipe("nvfp4"), gradient(ample)
    assert lean.memory()["learner_copy_bytes"] == 0 < ample.memory()["learner_copy_bytes"]
    assert (gradient(lean) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4-fast", "nvfp4,backward=dequantized"])
def test_kept_attention_is_not_projected_again(tiny_folder, device, family, recipe):
    model = minite.Model.from_pretrained(tiny_folder(family), recipe, device)
    model.recompute, gradients, repeats = True, [], []
    for model.keep_attention in (False, True):
        gradients.append(gradient(model))
        total = scores(model).sum()
        model.packed().set_tracing(True)
        total.backward()
        trace = model.packed().set_tracing(False)
        repeats.append(any(name.endswith("o_proj") for name, _ in trace))
        model.zero_grad()
    assert repeats == [True, False]
    tolerance = 0 if device == "cpu" else 0.01
    assert (gradients[1] - gradients[0]).norm() <= tolerance * gradients[0].norm()


def test_assigning_a_state_dict_keeps_the_head_tied(load):
    model = load()
    model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_frozen_parameter_gets_no_gradient(load):
    model = load()
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.requires_grad_(False)
    scores(model).sum().backward()
    assert attention.k_proj.weight.grad is None and attention.q_proj.weight.grad.any()


@pytest.mark.parametrize(("mode", "least"), [("dequantized", 0.95), ("fp8", 0.99), ("nvfp4", 0.9)])
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8"])
def test_each_backward_mode_stays_near_the_bf16_one(load, recipe, mode, least):
    found, wanted = gradient(load(f"{recipe},backward={mode}")), gradient(load(recipe))
    assert least < cosine_similarity(found, wanted, 0)


@pytest.mark.filterwarnings("ignore:.*Profiler clears")
def test_the_full_logits_never_exist():
    rows, vocab = 2048, 151_936
    config = minite.ModelConfig.named("tiny", vocab_size=vocab, hidden_size=16, num_hidden_layers=1)
    model = minite.Model.from_config(config, "bf16")
    responses = torch.randint(vocab, (8, rows // 8)).tolist()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as memory:
        chunked = scores(model, ([[1]] * 8, responses))
        chunked.sum().backward()
    events = sorted(memory.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max()
    assert 0 < peak < 4 * rows * vocab / 2

    expected = model.lm_head.weight.grad
    model.zero_grad()
    for response, wanted in zip(responses, chunked.view(8, -1), strict=True):
        whole = scores(model, ([[1]], [response]))  # few enough rows for one chunk
        assert torch.equal(whole, wanted)
        whole.sum().backward()
    assert (model.lm_head.weight.grad - expected).norm() < 0.01 * expected.norm()


def test_a_second_backward_pass_remakes_the_logits_that_the_first_used_up(load):
    model = load("nvfp4")
    total, weight = scores(model).sum(), model.lm_head.weight
    first, second = (torch.autograd.grad(total, weight, retain_graph=True)[0] for _ in range(2))
    assert (first - second).norm() < 0.01 * first.norm()


def step(model, **options):
    scores(model).sum().backward()
    torch.optim.AdamW(model.parameters(), 1e-2, **options).step()


CHANGES = {
    "step": step,
    "fused step": lambda model: step(model, fused=True),
    "load_state_dict": lambda m: m.load_state_dict({k: 3 * v for k, v in m.state_dict().items()}),
    "in place": lambda model: model.model.layers[1].mlp.up_proj.weight.detach().mul_(3),
    "round trip": lambda model: model.to(torch.float8_e5m2).float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_visible_change_repacks_once(load, change):
    model = load()
    before = scores(model)
    CHANGES[change](model)
    assert model.stale
    after = scores(model)
    version = model.packed().version()
    assert not torch.equal(after, before)
    assert torch.equal(after, scores(copy.deepcopy(model)))
    assert torch.equal(after, scores(model)) and model.packed().version() == version


def test_a_write_through_data_needs_a_sync(load):
    model = load()
    before = scores(model)
    model.model.layers[0].mlp.down_proj.weight.data.mul_(3)
    assert torch.equal(scores(model), before)
    minite.sync(model)
    assert not torch.equal(scores(model), before)


def test_a_repack_before_the_backward_pass_is_an_error(load):
    model = load()
    loss = scores(model).sum()
    minite.sync(model)
    with pytest.raises(RuntimeError, match="weights changed"):
        loss.backward()


def test_a_model_moves_between_devices(load):
    assert torch.equal(scores(load().cpu()), scores(minite.Model.from_pretrained(load().folder)))


def test_packed_weights_take_at_most_4_6_bits(device):
    config = minite.ModelConfig.named("qwen3-0.6b", num_hidden_layers=1, vocab_size=16)
    memory = minite.Model.from_config(config, device=device, masters=False).memory()
    assert 4.5 <= 8 * memory["packed_bytes"] / memory["packed_elements"] <= 4.6


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([[1]], [[2], [3]]), "1 prompts and 2 responses"),
        (([[]], [[2]]), "prompt 0 is empty"),
        (([[1]], [[300]]), "response 0 has the token 300"),
        (([[1] * 4000], [[2] * 100]), "4100 tokens, but the model has 4096"),
        ((["text"], [[2]]), "list of token ids"),
    ],
)
def test_bad_tokens_are_named(load, batch, message):
    with pytest.raises(ValueError, match=message):
        load().log_probs(*batch)


def test_a_pad_id_in_the_prompt_is_attended_to(tiny_folder):
    padded, plain = (
        minite.Model.from_pretrained(tiny_folder(**ids), "bf16")
        for ids in ({"eos_token_id": 9, "pad_token_id": 9}, {})
    )
    batch = [[4, 9, 5], [4, 5]], [[7, 8, 9], [7, 8, 9, 9, 9]]
    assert torch.equal(scores(padded, batch), scores(plain, batch))
    with_pad, without = padded.log_probs(*batch)
    assert len(with_pad) == 3 and not torch.equal(with_pad, without[:3])
