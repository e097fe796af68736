"""Batches, and their log-probs and gradients against those of transformers."""

import torch
from transformers import AutoModelForCausalLM

import minite


def tokens(*lengths):
    return [torch.randint(300, (length,)).tolist() for length in lengths]


def mixed_batch():
    """Shared and lone prompts, a one-token prompt, and responses of 0 and 1 tokens."""
    a, b, c = tokens(21, 1, 9)
    return [a, b, a, c, a, b, a], tokens(30, 4, 1, 70, 0, 12, 26)


def reference_log_probs(reference, prompts, responses, temperature):
    rows = []
    for prompt, response in zip(prompts, responses, strict=True):
        ids = torch.tensor([prompt + response], device=reference.device)
        logits = reference(ids).logits[0, len(prompt) - 1 : -1].float() / temperature
        rows.append(logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0])
    return torch.cat(rows)


def errors(model, reference, prompts, responses, temperature=1.0):
    """The mean log-prob error, and each gradient's relative error, against `reference`."""
    expected = reference_log_probs(reference, prompts, responses, temperature)
    if isinstance(model, minite.Model):
        got = torch.cat(model.log_probs(prompts, responses, temperature))
    else:
        got = reference_log_probs(model, prompts, responses, temperature)
    weights = torch.randn(len(got), generator=torch.Generator().manual_seed(0)).to(got.device)
    names, parameters = zip(*reference.named_parameters(), strict=True)
    wanted = torch.autograd.grad(expected @ weights, parameters)
    (got @ weights).backward()
    own = dict(model.named_parameters())
    assert own.keys() == set(names)
    return (got - expected).abs().mean().item(), {
        name: ((own[name].grad - grad).norm() / grad.norm()).item()
        for name, grad in zip(names, wanted, strict=True)
    }


def check_against_transformers(folder, recipe, device, batch, temperature=1.0):
    model = minite.Model.from_pretrained(folder, recipe, device)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    log_prob_error, gradient_errors = errors(model, reference, *batch, temperature)
    # BF16 keeps 8 bits, and a tiny model rounds a value about 20 times on the way.
    assert log_prob_error < 0.015
    worst = max(gradient_errors, key=gradient_errors.get)
    assert gradient_errors[worst] < 0.04, worst
