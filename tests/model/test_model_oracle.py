"""The model against transformers. Zero gap alone could hide two equally wrong sides."""

from dataclasses import replace

import pytest
import torch
from oracle import check_against_transformers, errors, mixed_batch, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

import minite

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
FAMILIES = {
    "qwen3": ("qwen3", {}),
    "qwen2-untied": ("qwen2", {"tie_word_embeddings": False}),
    "llama3-biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 128,
            "rope_scaling": {"rope_type": "llama3", **LLAMA3, **ORIGINAL},
        },
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_matches_transformers(tiny_folder, device, name):
    family, changes = FAMILIES[name]
    check_against_transformers(tiny_folder(family, **changes), "bf16", device, mixed_batch(), 0.8)


@pytest.mark.parametrize("backend", ["auto", "vendor"])
@pytest.mark.parametrize("attention", ["flash", "cudnn"])
def test_each_attention_path_matches_transformers(
    tiny_folder, device, monkeypatch, attention, backend
):
    monkeypatch.setenv("MINITE_ATTENTION", attention)
    check_against_transformers(tiny_folder(), f"bf16,backend={backend}", device, mixed_batch())


@pytest.mark.parametrize("backend", ["auto", "vendor"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_long_padded_sequence_beside_short_ones(tiny_folder, device, backend, head_dim):
    short, long = tokens(20, 5)
    batch = [short, long, short], tokens(9, 1016, 14)
    folder = tiny_folder(head_dim=head_dim)
    check_against_transformers(folder, f"bf16,backend={backend}", device, batch)


def test_the_reference_attention_gradient_matches_transformers(tiny_folder):
    folder = tiny_folder(head_dim=128)
    check_against_transformers(folder, "bf16,backend=reference", "cpu", mixed_batch())


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", **LLAMA3, **ORIGINAL},
        {"rope_type": "yarn", "factor": 64.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 64.0, "beta_fast": 4.0, "truncate": False, **ORIGINAL},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_table_matches_transformers(tiny_folder, scaling):
    folder = tiny_folder("llama", rope_scaling=scaling)
    rotary = AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb
    cosines, sines = rotary(torch.zeros(1), torch.arange(200)[None])
    config = minite.Model.from_pretrained(folder, "bf16").config
    expected = torch.cat([cosines[0, :, :32], sines[0, :, :32]], 1)
    torch.testing.assert_close(config.rope.table(200, 64, "cpu"), expected, rtol=0, atol=1e-4)


def test_smollm_is_as_close_to_fp32_as_transformers_in_bf16(smollm, device):
    encode = AutoTokenizer.from_pretrained(smollm).encode
    prompts = [encode("Question: why is the sky blue?\nAnswer:")] * 2
    responses = [
        encode(" Air scatters short waves of light more than long ones, so blue fills the sky."),
        encode(" It reflects the sea, or so my grandfather told me."),
    ]

    def load(dtype):
        return AutoModelForCausalLM.from_pretrained(smollm, dtype=dtype).to(device)

    reference = load(torch.float32)
    ours = errors(
        minite.Model.from_pretrained(smollm, "bf16", device), reference, prompts, responses
    )
    noise = errors(load(torch.bfloat16), reference, prompts, responses)
    assert ours[0] < 1.5 * noise[0]
    assert sum(ours[1].values()) < 1.5 * sum(noise[1].values())
    assert max(ours[1].values()) < 2 * max(noise[1].values())


def test_each_layer_takes_its_own_settings(tiny_folder, monkeypatch):
    folder = tiny_folder("llama")
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    other = AutoModelForCausalLM.from_pretrained(tiny_folder("llama", rope_theta=50.0))
    last = reference.model.layers[1]
    last.input_layernorm.variance_epsilon = last.post_attention_layernorm.variance_epsilon = 0.5

    def rotate_otherwise(_, args, kwargs):
        angles = other.model.rotary_emb(kwargs["hidden_states"], kwargs["position_ids"])
        return args, kwargs | {"position_embeddings": angles}

    last.self_attn.register_forward_pre_hook(rotate_otherwise, with_kwargs=True)
    batch, uniform = mixed_batch(), minite.Model.from_pretrained(folder, "bf16")
    first, second = uniform.config.layers
    layers = first, replace(second, epsilon=0.5, rope=replace(second.rope, theta=50.0))
    monkeypatch.setattr(minite.ModelConfig, "layers", layers)
    error, gradients = errors(minite.Model.from_pretrained(folder, "bf16"), reference, *batch)
    assert error < 0.02 < errors(uniform, reference, *batch)[0]
    assert max(gradients.values()) < 0.05


@pytest.mark.parametrize("log_prob_weight", [0, 0.3])
def test_the_entropy_has_the_gradient_of_the_full_softmax(tiny_folder, device, log_prob_weight):
    """With this vocabulary the CPU takes the rows in several pieces."""
    folder, (prompt, response) = tiny_folder(vocab_size=16384), tokens(5, 150)
    model = minite.Model.from_pretrained(folder, "bf16", device)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    ids = torch.tensor(prompt + response, device=device)
    softmax = torch.distributions.Categorical(logits=reference(ids[None]).logits[0, 4:-1] / 0.7)
    (log_probs,), (entropy,) = model.score([prompt], [response], 0.7, entropy_gradient=True)
    plain = model.score([prompt], [response], 0.7)
    assert torch.equal(log_probs, plain.log_probs[0]) and torch.equal(entropy, plain.entropy[0])

    weights = torch.randn(150).to(device)
    ((entropy + log_prob_weight * log_probs) @ weights).backward()
    ((softmax.entropy() + log_prob_weight * softmax.log_prob(ids[5:])) @ weights).backward()
    for name, theirs in reference.named_parameters():
        error = model.get_parameter(name).grad - theirs.grad
        assert error.norm() < 0.04 * theirs.grad.norm(), name
