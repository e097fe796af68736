"""Evaluation sets: maths problems, and passages whose last word is to be guessed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

import torch

from minite.data.examples import DataOptions, Example, load_examples
from minite.data.prompts import Prompts
from minite.engine.sampler import Sampler
from minite.evaluation.intervals import accuracy_interval
from minite.model import Model
from minite.model.divergence import Text, logits_of
from minite.rewards import Answer, Reward
from minite.support.errors import InputError

INSTRUCTION = "Work step by step, and end with the final answer in \\boxed{}."


@dataclass(frozen=True)
class Sampling:
    samples: int = 1
    max_new_tokens: int = 1024
    temperature: float | None = None
    """By default 0 for one sample, and 1 for more."""
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0


class EvalSet(Protocol):
    name: str
    prompts: Sequence[Sequence[int]]

    def score(self, model: Model) -> dict[str, Any]:
        """At least `accuracy`, `interval` and `n`."""

    def text(self, reference: Model, count: int | None = None) -> Text:
        """What KL is measured on, for the first `count` items."""


class Problems:
    """Prompts with sampled answers. `reward` is None if they will not be scored."""

    def __init__(
        self,
        data: DataOptions,
        limit: int | None,
        tokenizer: Any,
        max_positions: int,
        sampling: Sampling,
        reward: Reward | None = None,
        instruction: str = "",
    ) -> None:
        records = reward is not None and reward.needs_records
        examples = load_examples(data, need_labels=reward is not None, keep_records=records)
        examples = [_instructed(example, instruction) for example in examples[:limit]]
        # The sampler ends an answer at the model's last position.
        self._prompts = Prompts(examples, tokenizer, data, max_positions, max_new_tokens=1)
        self._sampling, self._reward = sampling, reward
        self.name = data.title
        self.prompts: Sequence[Sequence[int]] = [
            self._prompts.encode(e) for e in self._prompts.examples
        ]

    def score(self, model: Model) -> dict[str, Any]:
        """pass@1: for each problem the mean over its samples, and then the mean of these."""
        assert self._reward is not None
        k, temperature = self._sampling.samples, self._sampling.temperature
        if temperature is None:
            temperature = float(k > 1)
        answers = self._answer(model, len(self.prompts), k, temperature)
        timeouts = self._reward.num_timeouts
        rewards = self._reward(answers)
        means = [fmean(rewards[i : i + k]) for i in range(0, len(rewards), k)]
        return {
            "accuracy": fmean(means),
            "interval": accuracy_interval(means, k),
            "n": len(means),
            "samples": k,
            "length": fmean(len(answer.tokens) for answer in answers),
            "truncated_share": fmean(answer.truncated for answer in answers),
            "timeouts": self._reward.num_timeouts - timeouts,
        }

    def text(self, reference: Model, count: int | None = None) -> Text:
        """The reference's own answers at temperature 1, as an RL run would see them."""
        prompts = self.prompts[:count]
        return Text(prompts, [a.tokens for a in self._answer(reference, len(prompts), 1, 1.0)])

    def _answer(self, model: Model, count: int, n: int, temperature: float) -> list[Answer]:
        options = self._sampling
        done = Sampler(model).generate(
            self.prompts[:count],
            n,
            options.max_new_tokens,
            temperature,
            options.top_p,
            options.top_k,
            options.seed,
            stop_tokens=self._prompts.end_tokens,
        )
        answers = []
        for index, one in enumerate(done):
            truncated = one.finish_reason == "length"
            text = self._prompts.decode(one.tokens if truncated else one.tokens[:-1])
            example, prompt = self._prompts.examples[index // n], self.prompts[index // n]
            answers.append(Answer(example, text, prompt, one.tokens, truncated))
        return answers


class Passages:
    """LAMBADA: the last word is right if each of its tokens is the likeliest one."""

    def __init__(
        self, data: DataOptions, limit: int | None, tokenizer: Any, max_positions: int
    ) -> None:
        data = replace(data, prompt_key=data.prompt_key or "text")
        prompts, words = [], []
        for example in load_examples(data, need_labels=False)[:limit]:
            passage = example.text.rstrip()
            context = passage.rpartition(" ")[0].rstrip()
            prompt, whole = (tokenizer.encode(text, verbose=False) for text in (context, passage))
            if not context or not len(prompt) < len(whole) <= max_positions:
                raise InputError(
                    f"{data.title}, {example.where}: a passage needs at least two words and at "
                    f"most {max_positions} tokens"
                )
            prompts.append(prompt)
            words.append(whole[len(prompt) :])
        self.name = data.title
        self.prompts: Sequence[Sequence[int]] = prompts
        self._words = words

    def score(self, model: Model) -> dict[str, Any]:
        hits, losses = [], []
        all_logits = logits_of(model, Text(self.prompts, self._words))
        for word, logits in zip(self._words, all_logits, strict=True):
            targets = torch.tensor(word, device=logits.device)
            hits.append(float(torch.equal(logits.argmax(1), targets)))
            loss = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
            losses.append(loss.item())
        return {
            "accuracy": fmean(hits),
            "interval": accuracy_interval(hits),
            "n": len(hits),
            "perplexity": torch.tensor(fmean(losses), dtype=torch.float64).exp().item(),
        }

    def text(self, reference: Model, count: int | None = None) -> Text:
        """The whole passages."""
        pairs = list(zip(self.prompts, self._words, strict=True))[:count]
        return Text([p[:1] for p, _ in pairs], [[*p[1:], *word] for p, word in pairs])


def _instructed(example: Example, instruction: str) -> Example:
    """A chat is taken to hold its own instructions."""
    if not instruction or not isinstance(example.prompt, str):
        return example
    return example._replace(prompt=f"{example.prompt}\n{instruction}")
