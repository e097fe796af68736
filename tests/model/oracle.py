"""Batches, and their log-probs by transformers."""

import torch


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
