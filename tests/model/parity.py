"""Recipes, prompts and checks for comparing decoding with the learner, bit for bit."""

import random

import torch

CACHES = ["bf16", "fp8", "nvfp4"]
CORE = [f"{name},kv_cache={cache}" for name in ("bf16", "nvfp4") for cache in CACHES]
SHORT_LIST = ["bf16", "nvfp4", "nvfp4,kv_cache=fp8"]
OTHERS = [
    "fp8",
    "fp8,backward=fp8,kv_cache=fp8",
    "nvfp4,weight_block=2d,layers.1:weights=fp8",
    "w4a8",
    "w4a16",
    "w4a8,kv_cache=fp8",
    "w4a16,kv_cache=nvfp4",
    "nvfp4,rule=max",
    "nvfp4,rule=four_over_six",
    "nvfp4,weight_block=2d",
    "nvfp4,weight_outer=row",
    "nvfp4,activation_outer=static",
    "nvfp4,backward=fp8",
    "nvfp4,backward=dequantized",
    "nvfp4,keep_bf16=layers.0,down_proj:activations=fp8",
]


def prompts_of(lengths):
    draws = random.Random(sum(lengths))
    return [[draws.randrange(300) for _ in range(length)] for length in lengths]


def assert_same_bits(left, right):
    assert len(left) == len(right) > 0
    for index, (a, b) in enumerate(zip(left, right, strict=True)):
        a, b = a.detach().cpu(), b.detach().cpu()
        assert a.shape == b.shape and a.isfinite().all()
        differing = (a.view(torch.int32) != b.view(torch.int32)).nonzero().flatten().tolist()
        assert not differing, (
            f"answer {index}: {len(differing)} of {len(a)} differ, first at {differing[0]}: "
            f"{a[differing[0]].item()!r} and {b[differing[0]].item()!r}"
        )


def assert_same_answers(left, right):
    assert [one.tokens for one in left] == [one.tokens for one in right]
    assert_same_bits([one.log_probs for one in left], [one.log_probs for one in right])


def learner_log_probs(model, prompts, done, temperature=1.0):
    repeated = [prompt for prompt in prompts for _ in range(len(done) // len(prompts))]
    live = model.log_probs(repeated, [one.tokens for one in done], temperature=temperature)
    assert all(values.requires_grad for values in live)
    return live


def check_no_gap(sampler, prompts, temperature=1.0, **options):
    done = sampler.generate(prompts, temperature=temperature, ignore_eos=True, **options)
    live = learner_log_probs(sampler.model, prompts, done, temperature)
    assert_same_bits([one.log_probs for one in done], live)
    return done
