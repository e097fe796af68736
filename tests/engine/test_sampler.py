import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import minite

PROMPT = [5, 17, 200, 9]
EOS = 2


@pytest.fixture
def model(tiny_folder, device):
    return minite.Model.from_pretrained(tiny_folder(), "nvfp4", device=device)


def with_logits(tiny_folder, device, logits):
    """A model that gives these logits after any token, and -30 for all later ids."""
    folder = tiny_folder(tie_word_embeddings=False, num_hidden_layers=1, vocab_size=32)
    model = minite.Model.from_pretrained(folder, "bf16", device=device)
    weights = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    weights["model.embed_tokens.weight"] += 1
    weights["model.norm.weight"] += 1
    weights["lm_head.weight"][:, 0] = torch.tensor([*logits, *[-30.0] * (32 - len(logits))])
    model.load_state_dict(weights)
    return model


def texts(done):
    return [one.tokens for one in done]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"temperature": 0.5}, [0, 1, 2, 3, 4]),
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 1000}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.85}, [0, 1, 3]),
        ({"top_p": 1e-6}, [1]),
        ({"top_k": 3, "top_p": 0.85}, [1, 3]),
    ],
    ids=str,
)
def test_draws_follow_the_truncated_distribution(tiny_folder, device, options, kept):
    logits = torch.tensor([0.25, 2.0, -0.5, 1.0, 0.0])  # chances .099, .568, .047, .209, .077
    sampler = minite.Sampler(with_logits(tiny_folder, device, logits.tolist()))
    done = sampler.generate([[1]], n=100, max_new_tokens=40, ignore_eos=True, **options)
    drawn = torch.tensor(texts(done)).flatten()
    assert drawn.unique().tolist() == kept

    log_probs = (logits / options.get("temperature", 1.0)).log_softmax(0)
    expected = len(drawn) * log_probs[kept].softmax(0)
    chi_square = ((drawn.bincount()[kept] - expected) ** 2 / expected).sum()
    assert chi_square < 18.5  # the 99.9th percentile at 4 degrees of freedom
    torch.testing.assert_close(torch.cat([one.log_probs for one in done]), log_probs[drawn])
    entropy = -(log_probs.exp() * log_probs).sum()
    torch.testing.assert_close(done[0].entropy, entropy.expand(40))


def test_log_probs_are_taken_after_temperature(tiny_folder, device):
    model = with_logits(tiny_folder, device, [2.0, 0.0])
    (done,) = minite.Sampler(model).generate([[1]], max_new_tokens=1, temperature=0.5, top_k=1)
    assert done.tokens == [0]
    assert done.log_probs.item() == pytest.approx(-0.01815, abs=1e-5)
    assert model.log_probs([[1]], [[0]], temperature=0.5)[0].item() == done.log_probs.item()


def test_greedy_takes_the_lowest_id_on_a_tie(tiny_folder, device):
    sampler = minite.Sampler(with_logits(tiny_folder, device, [0.0, 1.0, 0.0, 1.0]))
    (done,) = sampler.generate([[1]], max_new_tokens=3, temperature=0)
    assert done.tokens == [1, 1, 1]
    assert done.log_probs[0] == pytest.approx(1 - math.log(2 * math.e + 2), abs=1e-6)


@pytest.mark.parametrize("recipe", ["bf16", "bf16,backend=vendor"])
@pytest.mark.parametrize("prefill_tokens", [8192, 2])
def test_log_probs_agree_with_transformers(tiny_folder, device, recipe, prefill_tokens):
    from transformers import AutoModelForCausalLM

    model = minite.Model.from_pretrained(tiny_folder(), recipe, device=device)
    oracle = AutoModelForCausalLM.from_pretrained(tiny_folder(), dtype=torch.float32)
    sampler = minite.Sampler(model, prefill_tokens=prefill_tokens)
    for one in sampler.generate([PROMPT], n=2, max_new_tokens=70, ignore_eos=True):
        logits = oracle(torch.tensor([PROMPT + one.tokens])).logits[0, len(PROMPT) - 1 : -1]
        expected = logits.log_softmax(1)[range(70), one.tokens]
        assert (one.log_probs - expected).abs().mean() < 0.02  # BF16 noise is about 0.008


def test_draws_depend_on_seed_request_and_sample_alone(model):
    sampler = minite.Sampler(model)
    first = texts(sampler.generate([PROMPT, PROMPT], n=2, seed=7, max_new_tokens=8))
    assert len({tuple(tokens) for tokens in first}) == 4
    assert texts(sampler.generate([PROMPT], 3, 8, seed=7, request_ids=[1]))[:2] == first[2:]
    assert not any(
        tokens in first for tokens in texts(sampler.generate([PROMPT] * 2, 2, 8, seed=8))
    )


def test_stop_tokens_end_an_answer_and_are_kept(model):
    sampler = minite.Sampler(model)
    prompts = [[4, EOS, 5]]
    size = {"n": 200, "max_new_tokens": 30, "temperature": 3.0}  # about 20 draws of EOS
    endless = sampler.generate(prompts, **size, ignore_eos=True)
    assert all(len(one.tokens) == 30 and one.finish_reason == "length" for one in endless)
    assert any(EOS in one.tokens[:-1] for one in endless)
    for extra in ([], [7, 8, 9, 9]):
        done = sampler.generate(prompts, **size, stop_tokens=extra)
        for whole, one in zip(endless, done, strict=True):
            ends = [i + 1 for i, token in enumerate(whole.tokens) if token in (EOS, *extra)]
            assert one.tokens == whole.tokens[: min(ends, default=30)]
            assert one.finish_reason == ("stop" if ends else "length")
            assert len(one.log_probs) == len(one.entropy) == len(one.tokens)


def test_answers_end_at_their_own_limit_or_the_models(tiny_folder, device):
    model = minite.Model.from_pretrained(tiny_folder(max_position_embeddings=20), device=device)
    done = minite.Sampler(model).generate([PROMPT, [1] * 19], 2, [1, 99, 5, 1], ignore_eos=True)
    assert [len(one.tokens) for one in done] == [1, 16, 1, 1]


def test_a_prompt_is_computed_once_for_its_group(model):
    for max_batch in (2, 512):
        sampler = minite.Sampler(model, max_batch=max_batch)
        sampler.generate([[3] * 100, [4] * 65], n=5, max_new_tokens=3)
        assert sampler.stats.prefill_tokens == 99 + 64


def test_a_waiting_answer_takes_the_place_of_one_that_ends(model):
    sampler = minite.Sampler(model, max_batch=2)
    sampler.generate([PROMPT], n=5, max_new_tokens=[40, 10, 10, 10, 10], ignore_eos=True)
    assert sampler.stats.steps == 40


def test_a_sync_leaves_nothing_stale(model):
    sampler = minite.Sampler(model)
    original = {name: value.clone() for name, value in model.state_dict().items()}
    tripled = {name: value * (3 if "proj" in name else 1) for name, value in original.items()}
    results = []
    for weights in (original, tripled, original):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights[name])
        sampler.sync()
        fresh = minite.Sampler(model.with_recipe("nvfp4"))
        ours, theirs = (
            s.generate([range(64)], 1, 40, ignore_eos=True)[0] for s in (sampler, fresh)
        )
        assert torch.equal(ours.log_probs, theirs.log_probs)
        results.append(ours.log_probs)
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_release_frees_the_cache_and_sampling_goes_on(model, device):
    sampler = minite.Sampler(model, cache_tokens=4096)
    first = sampler.generate([PROMPT], n=3, max_new_tokens=20)
    held = torch.cuda.memory_allocated() if device == "cuda" else None
    sampler.release()
    if held is not None:
        assert held - torch.cuda.memory_allocated() >= sampler.stats.cache_bytes
    # This takes the cache's old place, and must stay as it is.
    squatter = torch.full((sampler.stats.cache_bytes,), 255, dtype=torch.uint8, device=device)
    assert texts(sampler.generate([PROMPT], n=3, max_new_tokens=20)) == texts(first)
    assert squatter.min() == 255


def test_the_cache_shrinks_when_free_memory_lies_in_pieces(model, device):
    if device == "cpu":
        pytest.skip("the CPU's memory is in one piece")
    job = {"prompts": [PROMPT], "n": 512, "max_new_tokens": 400, "stop_tokens": range(50)}
    ample = minite.Sampler(model, cuda_graphs=False)
    expected, wanted = texts(ample.generate(**job)), ample.stats.cache_bytes
    ample.release()
    torch.cuda.empty_cache()
    torch.empty(wanted, dtype=torch.uint8, device=device)
    first, _between = (torch.empty(wanted // n, dtype=torch.uint8, device=device) for n in (2, 10))
    del first
    limit = torch.cuda.memory_reserved() + wanted // 4
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        lean = minite.Sampler(model, cuda_graphs=False)
        assert texts(lean.generate(**job)) == expected
        assert lean.stats.cache_bytes < 0.6 * wanted
        lean.release()
        engine = minite.Engine(model, cuda_graphs=False)
        for request_id in range(515):  # Later requests must not make it try again.
            engine.add(PROMPT, request_id=request_id, max_new_tokens=400, ignore_eos=True)
            if request_id >= 512:
                engine.step()
        assert engine.stats.cache_bytes < 0.6 * wanted and engine.stats.preemptions == 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_capture_finds_room_when_all_free_memory_is_cached(model, device):
    if device == "cpu":
        pytest.skip("graphs are the GPU's")
    first = minite.Sampler(model).generate([PROMPT], n=3, max_new_tokens=20)
    # The graphs of that sampler are gone, but torch still holds their pool.
    total = torch.cuda.get_device_properties(model.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / total)
    try:
        second = minite.Sampler(model).generate([PROMPT], n=3, max_new_tokens=20)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert texts(second) == texts(first)


def test_any_kind_of_caller(model):
    sampler = minite.Sampler(model)
    with torch.inference_mode():
        expected = texts(sampler.generate(torch.tensor([PROMPT]), max_new_tokens=8))
    assert sampler.generate([]) == []
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda _: sampler.generate([PROMPT], max_new_tokens=8), range(4))
        assert [texts(done) for done in results] == [expected] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1], []]}, "prompt 1 is empty"),
        ({"prompts": [[300]]}, "token 300.*0 to 299"),
        ({"prompts": [[-1]]}, "token -1"),
        ({"prompts": ["hello"]}, "prompt 0 takes integers"),
        ({"prompts": [1, 2]}, "prompt 0 takes integers"),
        ({"prompts": [[1] * 4096]}, "4096 tokens"),
        ({"n": 0}, "n must be at least 1"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"max_new_tokens": 2.5}, "max_new_tokens takes integers"),
        ({"max_new_tokens": [1, 2]}, "one for each"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": 1e-60}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"request_ids": [1, 2]}, "request_ids"),
        ({"stop_tokens": [300]}, "stop_tokens holds token 300"),
    ],
)
def test_bad_arguments_are_named(model, arguments, message):
    sampler = minite.Sampler(model)
    with pytest.raises(ValueError, match=message):
        sampler.generate(**{"prompts": [PROMPT]} | arguments)
    assert len(sampler.generate([PROMPT], max_new_tokens=1)) == 1


def test_bad_sizes_are_named(model):
    for option in ("cache_tokens", "max_batch", "prefill_tokens", "burst_steps"):
        with pytest.raises(ValueError, match=option):
            minite.Sampler(model, **{option: 0})
    with pytest.raises(ValueError, match="cache_tokens of at least 128"):
        minite.Sampler(model, cache_tokens=64).generate([PROMPT], max_new_tokens=100)
    with pytest.raises(torch.OutOfMemoryError, match="free memory holds"):
        minite.Sampler(model, cache_tokens=2**30).generate([PROMPT])


def test_weights_that_are_not_finite_are_an_error(model):
    with torch.no_grad():
        model.get_parameter("model.norm.weight")[0] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        minite.Sampler(model).generate([PROMPT])
