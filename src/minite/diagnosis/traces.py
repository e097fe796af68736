"""Every operation's output for one sequence, from decoding, the learner or transformers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from minite.diagnosis.transformers_learner import TransformersLearner
from minite.engine.sampler import Sampler
from minite.model import Model

# By operation, in the order that they run, and then by position.
Trace = dict[str, dict[int, Tensor]]

# minite's operations in a layer: the transformers modules whose input or outputs they equal.
_LAYER = {
    "input_layernorm": ("output", "input_layernorm"),
    "self_attn.qkv_proj": ("output", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.attention": ("input", "self_attn.o_proj"),
    "self_attn.o_proj": ("output", "self_attn.o_proj"),
    "post_attention_layernorm": ("output", "post_attention_layernorm"),
    "pre_feedforward_layernorm": ("output", "pre_feedforward_layernorm"),
    "mlp.gate_up_proj": ("output", "mlp.gate_proj", "mlp.up_proj"),
    "mlp.swiglu": ("input", "mlp.down_proj"),
    "mlp.down_proj": ("output", "mlp.down_proj"),
    "post_feedforward_layernorm": ("output", "post_feedforward_layernorm"),
}


def trace_decoding(model: Model, prompt: Sequence[int], **sampling: Any) -> tuple[list[int], Trace]:
    """Samples one answer through the KV cache, and returns it with its trace."""
    with _tracing(model) as trace:
        (done,) = Sampler(model, burst_steps=1, cuda_graphs=False).generate([prompt], **sampling)
    return done.tokens, _with_head(trace, prompt, done.log_probs)


def trace_forward(
    learner: Model | TransformersLearner,
    prompt: Sequence[int],
    response: Sequence[int],
    temperature: float = 1.0,
) -> Trace:
    """The pass that scores a response."""
    is_ours = isinstance(learner, Model)
    with _tracing(learner) if is_ours else _hooked(learner.module) as trace:
        (log_probs,) = learner.log_probs([prompt], [response], temperature)
    return _with_head(trace, prompt, log_probs)


def _with_head(trace: Trace, prompt: Sequence[int], log_probs: Tensor) -> Trace:
    rows = log_probs.detach().cpu()[:, None]
    return trace | {"log_probs": dict(enumerate(rows, len(prompt) - 1))}


@contextmanager
def _tracing(model: Any) -> Iterator[Trace]:
    """The trace is filled when the block ends."""
    store = model.packed()
    trace: Trace = {}
    store.set_tracing(True)
    try:
        yield trace
    finally:
        steps = store.set_tracing(False)
    positions: list[int] = []
    for name, output in steps:
        if name == "positions":
            positions = output.tolist()
        elif name != "tokens":
            rows = zip(positions, output.cpu(), strict=True)
            trace.setdefault(name, {}).update((at, row) for at, row in rows if at >= 0)


@contextmanager
def _hooked(module: Any) -> Iterator[Trace]:
    sources = {"model.embed_tokens": ("output", ["model.embed_tokens"])}
    for index in range(module.config.num_hidden_layers):
        for name, (side, *parts) in _LAYER.items():
            prefix = f"model.layers.{index}."
            sources[prefix + name] = (side, [prefix + part for part in parts])
    seen: dict[str, dict[str, Tensor]] = {}
    trace: Trace = {}
    with ExitStack() as hooks:
        for name, child in module.named_modules():

            def keep(_: Any, inputs: Any, output: Any, name: str = name) -> None:
                seen[name] = {"input": inputs[0][0].cpu(), "output": output[0].cpu()}

            if any(name in parts for _, parts in sources.values()):
                hooks.enter_context(child.register_forward_hook(keep))
        yield trace
    for name, (side, parts) in sources.items():
        if all(part in seen for part in parts):
            trace[name] = dict(enumerate(torch.cat([seen[part][side] for part in parts], 1)))
