"""Evaluation sets: maths problems, and passages whose last word is to be guessed."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Protocol

import torch

from minite.data.examples import DataOptions, Example, load_examples
from minite.data.prompts import Prompts
from minite.data.templates import Markup
from minite.evaluation.answering import Sampling, sample_answers
from minite.evaluation.intervals import accuracy_interval, mean_interval
from minite.model import Model
from minite.model.divergence import Text, logits_of
from minite.rewards import Reward, Score
from minite.rewards.scores import (
    answer_record,
    pass_at_n,
    scored_groups,
    summarise,
    summarise_answers,
)
from minite.support.errors import InputError

INSTRUCTION = "Work step by step, and end with the final answer in \\boxed{}."


class EvalSet(Protocol):
    name: str
    prompts: Sequence[Sequence[int]]

    def score(self, model: Model) -> dict[str, Any]:
        """At least `n`, and `accuracy` or else `reward` with its `interval`."""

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
        labels = reward is not None and reward.needs_labels
        read = sampling.environment.load_examples if sampling.environment else load_examples
        examples = read(data, need_labels=labels, keep_records=records)
        markup = Markup(tokenizer, data.chat_template_args)
        examples = [_instructed(example, instruction, markup) for example in examples[:limit]]
        # The sampler ends an answer at the model's last position.
        self._prompts = Prompts(examples, tokenizer, data, max_positions, max_new_tokens=1)
        self._sampling, self._reward = sampling, reward
        self.name = data.title
        self.answers: list[dict[str, Any]] = []
        """Those that were last scored, as they are saved."""
        self.prompts: Sequence[Sequence[int]] = [
            self._prompts.encode(e) for e in self._prompts.examples
        ]

    def score(self, model: Model) -> dict[str, Any]:
        """pass@1: for each problem the mean over its samples, and then the mean of these."""
        assert self._reward is not None
        k = self._sampling.samples
        answers = sample_answers(model, self._prompts, self.prompts, self._sampling)
        scores = self._reward.score(answers)
        self.answers = list(map(answer_record, answers, scores))
        groups, figures = scored_groups(scores, k), summarise(scores)
        if not groups:
            raise InputError(f"the reward could score none of the answers to {self.name}")
        return {
            **_means(groups, k),
            **({"pass_at_n": pass_at_n(scores, k)} if k > 1 else {}),
            "n": len(groups),
            "samples": k,
            **summarise_answers(answers),
            "timeouts": figures.pop("reward_timeouts"),
            "unscored": figures.pop("reward_unscored"),
            **{key: value for key, value in figures.items() if key != "reward"},
        }

    def text(self, reference: Model, count: int | None = None) -> Text:
        """The reference's own answers at temperature 1, as an RL run would see them."""
        prompts, sampling = (
            self.prompts[:count],
            replace(self._sampling, samples=1, temperature=1.0, environment=None),
        )
        answers = sample_answers(reference, self._prompts, prompts, sampling)
        return Text(prompts, [answer.tokens for answer in answers])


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


def _means(groups: list[list[Score]], samples: int) -> dict[str, Any]:
    """The mean reward, and the accuracy if the rewards are 0 or 1 or come with an `acc`."""
    rewards = [fmean(score.value or 0 for score in group) for group in groups]
    figures = {"reward": fmean(rewards), "reward_interval": mean_interval(rewards)}
    scores = [score for group in groups for score in group]
    if not all(0 <= s.parts["acc"] <= 1 if "acc" in s.parts else s.value in (0, 1) for s in scores):
        return figures | {"interval": figures["reward_interval"]}
    hits = [fmean(s.parts.get("acc", s.value or 0) for s in group) for group in groups]
    return {"accuracy": fmean(hits), "interval": accuracy_interval(hits, samples), **figures}


def _instructed(example: Example, instruction: str, markup: Markup) -> Example:
    """A chat, as messages or as rendered text, is taken to hold its own instructions."""
    if not instruction or not isinstance(example.prompt, str) or markup.is_in(example.prompt):
        return example
    return example._replace(prompt=f"{example.prompt}\n{instruction}")
