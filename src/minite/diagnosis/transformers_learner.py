"""A transformers model in the learner's place, as in most other RL frameworks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minite.model.files import is_adapter
from minite.model.reader import ModelReader
from minite.nn import convert
from minite.quant.recipe import Recipe


class TransformersLearner:
    """It shares minite's quantised linear layers, but not its attention, norms or head."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @classmethod
    def load(cls, folder: Path | None, device: torch.device) -> "TransformersLearner":
        from transformers import AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        reader = ModelReader(folder) if folder and is_adapter(folder) else None
        base = reader.adapter.base.folder if reader and reader.adapter else folder
        module: Any = AutoModelForCausalLM.from_pretrained(str(base), dtype=torch.bfloat16)
        if reader:
            for name, parameter in module.named_parameters():
                parameter.data = reader.read(name, parameter.shape)
        return cls(module.to(device))

    def convert(self, recipe: Recipe) -> "TransformersLearner":
        convert(self.module, recipe)
        return self

    @torch.no_grad()
    def log_probs(
        self,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        temperature: float = 1.0,
    ) -> list[Tensor]:
        scores = []
        for prompt, response in zip(prompts, responses, strict=True):
            ids = torch.tensor([[*prompt, *response]], device=self.module.device)
            logits = self.module(ids[:, :-1], use_cache=False, logits_to_keep=len(response)).logits
            log_probs = (logits[0].float() / temperature).log_softmax(-1)
            scores.append(log_probs.gather(1, ids[0, len(prompt) :, None]).flatten())
        return scores
