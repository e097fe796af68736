"""`minite eval`, against transformers and closed forms."""

import json
import random
import statistics

import pytest
import torch

import minite
from minite.evaluation.intervals import accuracy_interval, interval_of_mean, mean_interval


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def evaluate(cli, tiny_chat, device):
    def evaluate(*arguments, model=tiny_chat):
        status, printed, error = cli(
            "eval", "--model", model, "--device", device, "--json", *arguments
        )
        assert status == 0, error
        return json.loads(printed)

    return evaluate


@pytest.fixture
def passages(tmp_path):
    draws = random.Random(0)
    words = ["the", "cat", "sat", "on", "a", "mat", "again"]
    rows = [{"text": " ".join(draws.choices(words, k=3 + i))} for i in range(12)]
    return write(tmp_path / "passages.jsonl", rows)


def test_intervals_match_wilsons_and_cover_the_truth():
    assert accuracy_interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert accuracy_interval([0] * 30, samples=4) == pytest.approx((0, 0.1135), abs=1e-4)
    assert interval_of_mean([0.5, 0.3], [(0.47, 0.53), (0.26, 0.34)]) == pytest.approx(
        (0.375, 0.425)
    )
    draws, covered = random.Random(0), 0
    for _ in range(400):
        chances = [draws.betavariate(0.3, 0.7) for _ in range(30)]
        means = [sum(draws.random() < chance for _ in range(8)) / 8 for chance in chances]
        low, high = accuracy_interval(means, samples=8)
        covered += low <= 0.3 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_lambada_perplexity_matches_transformers(evaluate, tiny_chat, passages):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(tiny_chat, dtype=torch.float32)
    tokenizer, losses = AutoTokenizer.from_pretrained(tiny_chat), []
    for line in passages.read_text().splitlines()[:10]:
        text = json.loads(line)["text"]
        ids, size = torch.tensor(tokenizer.encode(text)), 1 + len(text.split()[-1])
        logits = theirs(ids[None]).logits[0, -size - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[-size:], reduction="sum"))
    result = evaluate("--task", "lambada", "--data", passages, "--recipe", "bf16", "--limit", 10)
    assert result["n"] == 10
    assert result["perplexity"] == pytest.approx(torch.stack(losses).mean().exp().item(), rel=0.03)


def test_a_real_model_guesses_an_obvious_last_word(evaluate, smollm, tmp_path):
    texts = [f"one two three four five six seven {word}" for word in ("eight", "eightyish", "cats")]
    data = write(tmp_path / "three.jsonl", [{"text": text} for text in texts])
    result = evaluate("--task", "lambada", "--data", data, "--recipe", "bf16", model=smollm)
    assert result["accuracy"] == pytest.approx(1 / 3)


def test_sets_count_alike_in_the_mean(evaluate, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text("def f(prompts, completions, labels):\n    return list(map(float, labels))\n")
    first = write(tmp_path / "a.jsonl", [{"question": "x", "answer": int(i < 1)} for i in range(4)])
    second = write(tmp_path / "b.jsonl", [{"original_text": "y", "ans": 1}] * 2)
    result = evaluate(
        *("--data", first, "--data", second, "--reward", f"{reward}:f"),
        *(
            "--prompt-key",
            "",
            "--prompt-key",
            "original_text",
            "--label-key",
            "",
            "--label-key",
            "ans",
        ),
        *("--samples", 3, "--max-new-tokens", 2),
    )
    assert [one["accuracy"] for one in result["sets"]] == [0.25, 1]
    assert (result["accuracy"], result["n"]) == (0.625, 6)


def test_students_interval_matches_its_table():
    for count, quantile in ((2, 12.706), (4, 3.182), (11, 2.228), (101, 1.984)):
        values = [float(i % 2) for i in range(count)]
        half = mean_interval(values)[1] - statistics.fmean(values)
        assert half * count**0.5 / statistics.stdev(values) == pytest.approx(quantile, rel=0.01)


def test_only_a_share_of_right_answers_is_called_accuracy(cli, evaluate, tiny_chat, tmp_path):
    (tmp_path / "r.py").write_text(
        "def signed(labels): return [None if l == '2' else 2 * int(l) - 1 for l in labels]\n"
        "def told(labels): return [{'score': s, 'acc': s == 1} for s in signed(labels)]\n"
    )
    rows = [{"question": "x", "answer": label} for label in (1, 0, 0, 0, 0, 0, 0, 0, 2)]
    options = "--data", write(tmp_path / "a.jsonl", rows), "--max-new-tokens", 1, "--reward"
    result = evaluate(*options, f"{tmp_path}/r.py:signed", "--out", tmp_path / "new/saved.jsonl")
    assert "accuracy" not in result and (result["reward"], result["unscored"]) == (-0.75, 1)
    assert result["interval"] == pytest.approx((-0.75 - 2.365 / 4, -0.75 + 2.365 / 4), abs=1e-3)
    saved = map(json.loads, (tmp_path / "new/saved.jsonl").read_text().splitlines())
    assert [line["reward"] for line in saved] == [1, *[-1] * 7, None]
    table = cli("eval", "--model", tiny_chat, *options, f"{tmp_path}/r.py:signed")[1]
    assert "-0.75" in table and "%" not in table and "accuracy" not in table
    result = evaluate(*options, f"{tmp_path}/r.py:told")
    assert (result["accuracy"], result["reward"]) == (1 / 8, -0.75)


def test_the_published_sets_are_read_as_they_are(evaluate, shared):
    pytest.importorskip("math_verify")
    files = ["gsm8k/test.jsonl", "math500/test.jsonl", "olympiadbench/test.jsonl"]
    files += ["svamp/test.json", "dapo_math_17k/train_6k.parquet"]
    sets = [word for file in files for word in ("--data", shared / "data" / file)]
    result = evaluate(*sets, "--limit", 2, "--max-new-tokens", 1)
    assert [one["n"] for one in result["sets"]] == [2] * 5


def test_kl_is_zero_for_bf16_and_grows_with_quantising(evaluate, passages):
    options = ("--task", "kl", "--data", passages, "--max-new-tokens", 16)
    kls = [evaluate(*options, "--recipe", recipe)["kl"] for recipe in ("bf16", "w4a16", "nvfp4")]
    assert 0 == kls[0] < kls[1] < kls[2]


def test_the_three_errors_stand_apart(cli, evaluate, tiny_chat, passages, tmp_path):
    options = ("--task", "lambada", "--data", passages, "--errors")
    exact, online, same, static, weights_only = evaluate(*options)["rows"]
    assert exact["mismatch"] == online["mismatch"] == 0 < online["kl"]
    assert (same["kl"], same["mismatch"], same["perplexity"]) == (0, 0, online["perplexity"])
    assert all(row["kl"] > 0 and row["mismatch"] > 0 for row in (static, weights_only))
    minite.export(tiny_chat, tmp_path / "out", recipe="w4a16")
    table = cli("eval", "--model", tiny_chat, *options, "--export", tmp_path / "out")[1]
    assert "conversion error" in table and "W4A16" in table and "W4A4" not in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "lamda"], "Did you mean 'lambada'"),
        (["--reward", "exact"], "found none of the columns"),
        (["--task", "lambada", "--errors", "--recipe", "bf16"], "a recipe that quantises"),
        (["--label-key", "a", "--label-key", "b"], "once for each of the 1 sets"),
        (["--out", "."], "is not a file"),
        (["--out", "a.jsonl", "--task", "kl"], "goes with math"),
        (["--chat-template-args", "yes"], "JSON object"),
    ],
)
def test_bad_arguments_are_refused(cli, tiny_chat, passages, arguments, message):
    status, _, error = cli("eval", "--model", tiny_chat, "--data", passages, *arguments)
    assert status == 2 and message in error


def test_a_hint_names_only_what_the_command_takes(cli, tiny_chat, tmp_path):
    (table := tmp_path / "sums.csv").write_text("question;answer\na;1.500\nb;2,25\n")
    asking = ["--model", tiny_chat, "--max-new-tokens", 1, "--data"]
    for command in ("eval", "generate"):
        status, _, errors = cli(command, *asking, table)
        assert status == 2 and "Set --decimal-comma to true" in errors
        out = tmp_path / f"{command}.jsonl"
        assert cli(command, *asking, table, "--decimal-comma", "true", "--out", out)[0] == 0
        labels = [json.loads(line)["label"] for line in out.read_text().splitlines()]
        assert labels == ["1500", "2.25"]
    assert cli("gap", *asking, table)[0] == 0

    pytest.importorskip("datasets")
    (empty := tmp_path / "empty").mkdir()
    assert "see --subset and --split" in cli("eval", *asking, empty)[2]
    assert "(save the rows that you want as a file)" in cli("gap", *asking, empty)[2]
