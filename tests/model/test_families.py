"""Families with windows, layers without RoPE, or norms of their own, from config to export."""

import json

import pytest
import torch
from oracle import check_against_transformers, mixed_batch, tokens
from parity import CACHES, assert_same_bits, check_no_gap, learner_log_probs, prompts_of
from transformers import AutoConfig, AutoModelForCausalLM

import minite
from minite.diagnosis.alignment import first_difference
from minite.diagnosis.traces import trace_forward
from minite.diagnosis.transformers_learner import TransformersLearner

FULL, SLIDING = "full_attention", "sliding_attention"
# No test draws this pad token, whose embedding gets no gradient in transformers.
PADDED = {"vocab_size": 304, "pad_token_id": 303}
WINDOW = {"use_sliding_window": True, "sliding_window": 12}
GEMMA = PADDED | {"sliding_window": 12, "sliding_window_pattern": 2, "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 8.0}
MAIN = {
    "mistral": ("mistral", {"sliding_window": 12, "tie_word_embeddings": False}),
    "smollm3": ("smollm3", PADDED | WINDOW | {"no_rope_layer_interval": 2}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"head_dim": 256, "rope_local_base_freq": 20.0, "rope_scaling": LINEAR},
    ),
}
MODELS = MAIN | {
    "mistral-full": ("mistral", {"sliding_window": 4096}),
    "mistral-listed": ("mistral", {"sliding_window": 12, "layer_types": [FULL, SLIDING]}),
    "ministral": ("ministral", {"sliding_window": 12, "layer_types": [SLIDING, FULL]}),
    "smollm3-listed": ("smollm3", PADDED | {"no_rope_layers": [0, 1], "rope_theta": None}),
    "gemma3-by-kind": (
        "gemma3_text",
        GEMMA
        | {
            "query_pre_attn_scalar": 168,
            "attention_bias": True,
            "layer_types": [FULL, SLIDING],
            "rope_theta": None,
            "rope_parameters": {FULL: LINEAR, SLIDING: {"rope_type": "default", "rope_theta": 20}},
        },
    ),
    "qwen2": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", WINDOW | {"max_window_layers": 0}),
}
each_main = pytest.mark.parametrize("name", MAIN)


@pytest.fixture
def folder(tiny_folder, name):
    family, changes = MODELS[name]
    return tiny_folder(family, **changes)


def config_of(family, **changes):
    return minite.ModelConfig.named("tiny", model_type=family, **changes)


@pytest.mark.parametrize("name", MODELS)
def test_bf16_matches_transformers(folder, device):
    check_against_transformers(folder, "bf16", device, mixed_batch(), 0.8)


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
@pytest.mark.parametrize("backend", ["auto", "vendor"])
def test_a_window_holds_where_cudnn_is_asked_for(folder, device, monkeypatch, backend):
    monkeypatch.setenv("MINITE_ATTENTION", "cudnn")
    batch = tokens(5, 40), tokens(150, 9)
    check_against_transformers(folder, f"bf16,backend={backend}", device, batch)


@each_main
def test_every_step_and_all_logits_match_transformers(folder, device):
    prompt, response = tokens(5, 70)
    model = minite.Model.from_pretrained(folder, "bf16", device)
    reference = TransformersLearner.load(folder, torch.device(device))
    reference.module.float()
    ours, theirs = (trace_forward(one, prompt, response) for one in (model, reference))
    assert list(ours) == list(theirs)
    assert first_difference(theirs, ours, tolerance=0.05) is None
    wanted = reference.module(torch.tensor([prompt + response], device=device)).logits[0, 4:-1]
    (logits,) = model.logits([prompt], [response])
    assert (logits.float() - wanted).norm() < 0.02 * wanted.norm()


@each_main
@pytest.mark.parametrize("cache", CACHES)
def test_decoding_and_reused_prefixes_have_no_gap(folder, device, cache):
    model = minite.Model.from_pretrained(folder, f"nvfp4,kv_cache={cache}", device)
    check_no_gap(minite.Sampler(model), prompts_of([1, 9, 70, 135]), n=2, max_new_tokens=16)

    engine, (chat,) = minite.Engine(model, prefill_tokens=40), prompts_of([90])
    for given in prompts_of([110, 3, 0]):
        engine.add(chat, max_new_tokens=5, ignore_eos=True)
        done = []
        while engine.busy:
            done += [one for _, one in engine.step()]
        assert_same_bits([done[0].log_probs], learner_log_probs(model, [chat], done))
        chat = chat + done[0].tokens + given
    assert engine.stats.prefill_tokens == 89 + 110 + 3


@pytest.mark.parametrize("name", ["gemma3"])
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4,backward=fp8"])
@pytest.mark.parametrize("keep_attention", [False, True])
def test_recomputing_gives_the_same_gradients(folder, device, recipe, keep_attention):
    batch, gradients = mixed_batch(), []
    for recompute in (False, True):
        model = minite.Model.from_pretrained(folder, recipe, device)
        model.recompute, model.keep_attention = recompute, keep_attention
        torch.cat(model.log_probs(*batch)).sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    for kept, recomputed in zip(*gradients, strict=True):
        assert (kept - recomputed).norm() <= (0 if device == "cpu" else 0.01) * kept.norm()


@each_main
@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_a_trained_model_saves_exports_and_verifies(folder, tmp_path, device, layout):
    model, batch = minite.Model.from_pretrained(folder, "w4a16", device), (tokens(9), tokens(30))
    torch.cat(model.log_probs(*batch)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    saved, exported = tmp_path / "saved", tmp_path / "exported"
    model.save_pretrained(saved)
    _, report = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values())
    minite.export(saved, exported, layout, "w4a16", device=device)
    loaded = minite.Model.from_pretrained(exported, "w4a16", device)
    assert_same_bits(loaded.log_probs(*batch), model.log_probs(*batch))
    assert minite.verify(exported, saved, device).faults == []


@pytest.mark.parametrize("name", ["gemma3"])
def test_verify_names_a_lost_window(folder, tmp_path):
    minite.export(folder, tmp_path, "modelopt", "w4a16")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window_pattern": 1}))
    assert "windows=()" in str(minite.verify(tmp_path, folder).faults)


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {}, [4096, 4096]),
        ("mistral", {"sliding_window": None}, [0, 0]),
        ("mistral", {"sliding_window": 40960}, [0, 0]),
        ("qwen2", {"sliding_window": 12, "max_window_layers": 0}, [0, 0]),
        ("qwen2", WINDOW, [0, 0]),
        ("qwen3", WINDOW | {"max_window_layers": 0, "layer_types": [FULL] * 2}, [0, 0]),
        ("qwen3", WINDOW | {"max_window_layers": 0, "sliding_window": None}, [0, 0]),
        ("qwen3_moe", WINDOW, [12, 12]),
        ("llama", WINDOW, [0, 0]),
    ],
)
def test_which_layers_slide(family, changes, windows):
    assert [layer.window for layer in config_of(family, **changes).layers] == windows


@pytest.mark.parametrize("family", ["mistral", "smollm3", "gemma3_text"])
def test_defaults_are_those_of_transformers(family):
    sizes = dict(vocab_size=304, hidden_size=256, intermediate_size=64, num_attention_heads=8)
    given = {"model_type": family, "num_hidden_layers": 12, "eos_token_id": 2, **sizes}
    written_out = AutoConfig.for_model(**given).to_dict()
    assert minite.ModelConfig.from_dict(given) == minite.ModelConfig.from_dict(written_out)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window must be a positive integer, got 0"),
        ("mistral", {"layer_types": [FULL]}, "layer_types must list .* each of its 2 layers"),
        ("mistral", {"layer_types": [FULL, "chunked_attention"]}, "chunked_attention"),
        ("llama", {"layer_types": [FULL, SLIDING]}, "a llama model has no sliding window"),
        ("smollm3", {"no_rope_layers": "01"}, "no_rope_layers must list 0 or 1"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "must be gelu_pytorch_tanh, got 'gelu'"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "must map full_attention"),
        ("gemma3", {}, "Save its text model alone"),
    ],
)
def test_a_bad_config_is_named(family, changes, message):
    with pytest.raises(minite.InputError, match=message):
        config_of(family, **changes)


def test_random_gains_start_at_one():
    model = minite.Model.from_config(config_of("gemma3_text"))
    assert not any(weight.any() for name, weight in model.named_parameters() if "norm" in name)
