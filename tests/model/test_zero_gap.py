"""The log-probs of cached, token-by-token decoding equal those that gradients flow through."""

import random

import pytest
import torch
from parity import (
    CACHES,
    CORE,
    OTHERS,
    SHORT_LIST,
    assert_same_answers,
    assert_same_bits,
    check_no_gap,
    learner_log_probs,
    prompts_of,
)

import minite

# The GPU's GEMMs cut long sums into segments, which only a wider model reaches.
WIDE = {"hidden_size": 1152, "intermediate_size": 2576, "head_dim": 128, "num_attention_heads": 8}


@pytest.fixture
def load(tiny_folder, device):
    def load(recipe, family="qwen3", **changes):
        sizes = (WIDE if device == "cuda" else {}) | {"max_position_embeddings": 20480} | changes
        model = minite.Model.from_pretrained(tiny_folder(family, **sizes), recipe, device=device)
        if model.recipe.activation_outer == "static":
            model.calibrate(prompts_of([40, 40]))
        return model

    return load


@pytest.mark.parametrize("recipe", CORE + OTHERS)
def test_every_zero_gap_recipe_has_no_gap(load, recipe):
    model = load(recipe)
    assert model.recipe.zero_gap
    prompts = prompts_of([1, 2, 17, 63, 64, 65, 130])
    check_no_gap(minite.Sampler(model), prompts, n=2, max_new_tokens=12)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"head_dim": 64, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("llama", {"head_dim": 64, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ("llama", {"head_dim": 128, "tie_word_embeddings": False, "mlp_bias": True}),
    ],
)
def test_other_architectures_have_no_gap(load, family, changes, cache):
    model = load(f"nvfp4,kv_cache={cache}", family, **changes)
    check_no_gap(minite.Sampler(model), prompts_of([3, 60, 250]), n=2, max_new_tokens=10)


def test_one_activation_scale_for_the_batch_opens_a_gap(load):
    model = load("nvfp4-tensor")
    prompts = prompts_of([5, 20, 70])
    done = minite.Sampler(model).generate(prompts, n=2, max_new_tokens=16, ignore_eos=True)
    live = torch.cat(learner_log_probs(model, prompts, done)).cpu()
    assert not model.recipe.zero_gap
    assert (live - torch.cat([one.log_probs for one in done])).abs().mean() > 0.01


@pytest.mark.parametrize("recipe", [*CORE, "fp8", "w4a8", "w4a16"])
def test_batch_size_changes_nothing(load, recipe):
    """The sizes lie on both sides of each row count at which a GEMM changes kernel."""
    sampler = minite.Sampler(load(recipe))
    prompts = prompts_of([1 + i % 3 for i in range(300)])
    everything = check_no_gap(sampler, prompts, max_new_tokens=3)
    for size in (1, 2, 3, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257):
        done = sampler.generate(prompts[:size], max_new_tokens=3, ignore_eos=True)
        assert_same_answers(done, everything[:size])


@pytest.mark.parametrize("recipe", SHORT_LIST)
def test_order_and_micro_batches_change_nothing(load, recipe):
    model = load(recipe)
    sampler = minite.Sampler(model)
    prompts = prompts_of(range(1, 70, 3))
    limits = [1 + 7 * i % 20 for i in range(len(prompts))]
    done = check_no_gap(sampler, prompts, max_new_tokens=limits)

    order = random.Random(0).sample(range(len(prompts)), len(prompts))
    prompts, limits, done = ([values[i] for i in order] for values in (prompts, limits, done))
    shuffled = sampler.generate(prompts, 1, limits, request_ids=order, ignore_eos=True)
    assert_same_answers(shuffled, done)
    for size in (1, 5):
        starts = range(0, len(prompts), size)
        parts = [
            learner_log_probs(model, prompts[i : i + size], done[i : i + size]) for i in starts
        ]
        assert_same_bits([one.log_probs for one in done], [row for part in parts for row in part])


@pytest.mark.parametrize("recipe", CORE)
def test_no_gap_across_page_tile_and_chunk_borders(load, device, recipe):
    borders = [64, 128, 256, 512, 1024, 2048]
    if device == "cuda":
        borders += [2304, 3072, 4096, 16384, 20476]
    sampler = minite.Sampler(load(recipe))
    prompts = prompts_of([border - 4 for border in borders])
    done = check_no_gap(sampler, prompts, n=2, max_new_tokens=8)
    # Alone, a long sequence is split over more blocks than in a batch.
    ids = [len(prompts) - 1]
    alone = sampler.generate(prompts[-1:], max_new_tokens=8, request_ids=ids, ignore_eos=True)
    assert_same_answers(alone, done[-2:-1])


@pytest.mark.parametrize("cache", CACHES)
def test_no_gap_on_a_long_answer(load, device, cache):
    length = 300 if device == "cpu" else 20470 if cache == "fp8" else 3200
    sampler = minite.Sampler(load(f"nvfp4,kv_cache={cache}"))
    (done,) = check_no_gap(sampler, prompts_of([10]), max_new_tokens=length)
    assert len(done.tokens) == length


@pytest.mark.parametrize("recipe", CORE)
def test_pre_emption_changes_nothing(load, recipe):
    model = load(recipe)
    prompts = prompts_of([30, 70])
    small = minite.Sampler(model, cache_tokens=384)
    done = check_no_gap(small, prompts, n=2, max_new_tokens=130)
    assert small.stats.preemptions > 0
    assert_same_answers(done, minite.Sampler(model).generate(prompts, 2, 130, ignore_eos=True))


@pytest.mark.parametrize(
    "options",
    [{"max_batch": 3}, {"prefill_tokens": 1}, {"burst_steps": 5}, {"cuda_graphs": False}],
    ids=str,
)
def test_sampler_options_change_nothing(load, options):
    model = load("nvfp4,kv_cache=fp8")
    arguments = (prompts_of([1, 40, 65, 129]), 3, 20)
    stops = {"stop_tokens": range(20)}
    done = minite.Sampler(model, **options).generate(*arguments, **stops)
    assert {one.finish_reason for one in done} == {"stop", "length"}
    assert_same_answers(done, minite.Sampler(model).generate(*arguments, **stops))


@pytest.mark.parametrize("recipe", SHORT_LIST)
def test_no_gap_at_other_temperatures_and_with_truncation(load, recipe):
    sampler = minite.Sampler(load(recipe, vocab_size=5003))
    for options in ({"temperature": 0.3}, {"temperature": 1.7, "top_p": 0.8, "top_k": 40}):
        check_no_gap(sampler, prompts_of([4, 30]), n=3, max_new_tokens=8, **options)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("recipe", SHORT_LIST)
def test_no_gap_after_optimiser_steps(load, recipe, recompute):
    model = load(recipe)
    model.recompute = recompute
    sampler = minite.Sampler(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    prompts = prompts_of([5, 66])
    totals = set()
    for _ in range(3):
        done = sampler.generate(prompts, n=2, max_new_tokens=6, ignore_eos=True)
        sampler.release()
        live = learner_log_probs(model, prompts, done)
        assert_same_bits([one.log_probs for one in done], live)
        total = torch.cat(live).sum()
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        totals.add(total.item())
    assert len(totals) == 3


@pytest.mark.parametrize("recipe", SHORT_LIST)
def test_thread_count_changes_nothing(load, device, recipe):
    if device != "cpu":
        pytest.skip("threads are the CPU's")
    model = load(recipe)
    prompts = prompts_of([3, 70, 300])
    before = torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(check_no_gap(minite.Sampler(model), prompts, n=2, max_new_tokens=4))
    finally:
        torch.set_num_threads(before)
    assert_same_answers(results[0], results[1])
    assert_same_answers(results[0], results[2])


def test_no_gap_on_the_other_back_end(load, device):
    backend = "reference" if device == "cpu" else "tensor_core"
    sampler = minite.Sampler(load(f"nvfp4,kv_cache=fp8,backend={backend}"))
    check_no_gap(sampler, prompts_of([2, 62]), n=2, max_new_tokens=6)


def test_no_gap_on_a_real_model(smollm, device):
    model = minite.Model.from_pretrained(smollm, "nvfp4,kv_cache=fp8", device=device)
    check_no_gap(minite.Sampler(model), prompts_of([9, 60]), n=2, max_new_tokens=8, temperature=0.8)
