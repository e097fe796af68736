"""The same work in transformers, as a check from outside."""

from collections.abc import Sequence
from typing import Any

import torch

from minite.bench.workbench import Workbench
from minite.support.clock import seconds_for
from minite.support.race import Trial


def transformers_model(bench: Workbench, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    config = AutoConfig.for_model(**bench.config.to_dict())
    with bench.device, no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    masters = dict(bench.masters.named_parameters())
    for name, parameter in model.named_parameters():
        parameter.data = masters[name].detach().to(dtype)
    return model


def generate(
    bench: Workbench, prompts: Sequence[Sequence[int]], new_tokens: int, dtype: torch.dtype
) -> Trial:
    model = transformers_model(bench, dtype).eval()
    ids = torch.tensor(prompts, device=bench.device)

    def run(count: int) -> None:
        mask = torch.ones_like(ids)
        settings = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
        output = model.generate(ids, attention_mask=mask, max_new_tokens=count, **settings)
        assert output.shape[1] == ids.shape[1] + count

    run(2)
    seconds = seconds_for(lambda: run(new_tokens), bench.device)
    return Trial(seconds, {"tokens_per_s": len(prompts) * new_tokens / seconds})


def update(
    bench: Workbench, model: Any, ids: torch.Tensor, optimizer: torch.optim.Optimizer
) -> None:
    """One optimiser step on the masters. A BF16 `model` is a copy, brought up to date after it."""
    model.train()
    if bench.recompute:
        # transformers renamed this method within version 5.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    for batch in ids.split(max(1, bench.micro_batch_tokens // ids.shape[1])):
        logits = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1).float()
        loss = torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
        del logits
        loss.backward()
    masters = dict(bench.masters.named_parameters())
    for name, parameter in model.named_parameters():
        masters[name].grad, parameter.grad = parameter.grad.float(), None
    optimizer.step()
    optimizer.zero_grad()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(masters[name].detach())
