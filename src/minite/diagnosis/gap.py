"""The gap between an outside sampler's log-probs and a model's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from minite.diagnosis.responses import Response
from minite.model import Model
from minite.rollout.batches import Rollout
from minite.rollout.workload import learner_log_probs
from minite.support.errors import InputError


def rescore(model: Model, responses: Sequence[Response], temperature: float) -> Iterator[Response]:
    """An outside sampler's responses, with the model's log-probs as the learner's."""
    vocab, positions = model.config.vocab_size, model.config.max_positions
    for response in responses:
        ids = [*response.prompt, *response.tokens]
        if max(ids) >= vocab or len(ids) > positions:
            raise InputError(
                f"{response.where}: {len(ids)} tokens with ids up to {max(ids)} do not fit a model "
                f"with {positions} positions and {vocab} ids"
            )
    responses = [response for response in responses if response.tokens]
    rollouts = [Rollout(r.prompt, r.tokens, ()) for r in responses]
    with torch.no_grad():
        scores = learner_log_probs(model, rollouts, temperature)
    for response, values in zip(responses, scores, strict=True):
        yield replace(response, learner_log_probs=values.numpy())
