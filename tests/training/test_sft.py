"""`minite sft`."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from minite.data.examples import DataOptions, load_examples
from minite.data.prompts import Prompts, load_tokenizer
from minite.runs.folder import RunFolder
from minite.support.errors import InputError


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def sft(tiny_chat, tmp_path, cli):
    rows = [{"prompt": f"{i}?", "completion": "ab" * (1 + i % 3)} for i in range(8)]
    data = write(tmp_path / "rows.jsonl", rows)
    settings = [f"model={tiny_chat}", f"data={data}", f"out={tmp_path}/run", "device=cpu"]
    settings += ["optim.lr=3e-3", "log.tensorboard=false"]
    return lambda *more: cli("sft", *settings, *more)


def test_the_loss_is_transformers_on_the_answer_and_its_end(sft, tiny_chat, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    validation = f"eval.path={tmp_path}/rows.jsonl"
    status, _, console = sft("recipe=bf16", "steps=1", "rollout.prompts=8", validation)
    assert status == 0, console
    model = AutoModelForCausalLM.from_pretrained(tiny_chat, dtype=torch.float32)
    tokenizer, total, count = AutoTokenizer.from_pretrained(tiny_chat), 0, 0
    for i in range(8):
        prompt, answer = map(tokenizer.encode, (f"user:{i}?|bot:", "ab" * (1 + i % 3) + "</s>"))
        ids, labels = torch.tensor([[prompt + answer], [[-100] * len(prompt) + answer]])
        total += model(ids, labels=labels).loss.item() * len(answer)
        count += len(answer)
    folder = RunFolder(tmp_path / "run")
    (line,), (before, after) = folder.read("metrics"), folder.read("eval")
    assert line["loss"] == pytest.approx(total / count, abs=0.01)
    assert after["loss"] < before["loss"] == pytest.approx(line["loss"])
    assert f"loss {line['loss']:.3f}" in console and "gap" not in console


def test_it_learns_in_nvfp4_resumes_exactly_and_exports(sft, cli, tmp_path):
    settings = ["rollout.prompts=3", f"eval.path={tmp_path}/rows.jsonl", "eval.keep_best=-loss"]
    assert sft(*settings, "epochs=3", f"out={tmp_path}/whole")[0] == 0
    assert sft(*settings, "steps=4")[0] == 0
    assert "resuming from" in sft(*settings, "epochs=3")[2]
    whole, resumed = (load_file(tmp_path / n / "model/model.safetensors") for n in ("whole", "run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    losses = [line["loss"] for line in RunFolder(tmp_path / "run").read("metrics")]
    assert len(losses) == 8 and losses[-1] < losses[0] / 2
    assert cli("export", tmp_path / "run", "--out", tmp_path / "export")[0] == 0
    assert cli("report", tmp_path / "run", "--out", tmp_path / "report.html")[0] == 0


@pytest.mark.parametrize(
    ("row", "setting", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "kl_weight=0.1", "takes no kl_weight"),
        ({"prompt": "a", "completion": "b"}, "loss.ratio=gspo", "takes no loss"),
        ({"prompt": "a"}, "steps=1", "data.label_key"),
        ({"prompt": "a", "completion": "b" * 100_000}, "steps=1", "line 1: the prompt's"),
    ],
)
def test_what_it_cannot_train_on_is_refused(row, setting, message, sft, tmp_path):
    write(tmp_path / "rows.jsonl", [row])
    status, _, error = sft(setting)
    assert status == 2 and message in error


ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "So 1,000."}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "So 1,000."},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"problem": "Q", "answer": "1000", "solution": "So 1,000."},
        {"messages": [ASKED, ANSWERED], "answer": "1000"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "So 1,000."}]},
    ],
)
def test_the_usual_layouts_give_the_worked_answer(row, tmp_path):
    options = DataOptions(write(tmp_path / "rows.jsonl", [row]))
    (example,) = load_examples(options, need_labels=True, as_answers=True)
    assert (example.text, example.label) == ("Q", "So 1,000.")


def test_a_tables_numbers_stay_as_written_and_tool_calls_are_not_dropped(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt;answer\nQ;7,5\n")
    (example,) = load_examples(
        DataOptions(tmp_path / "rows.csv"), need_labels=True, as_answers=True
    )
    assert example.label == "7,5"
    calling = {"messages": [ASKED, ANSWERED | {"tool_calls": [{"name": "f"}]}]}
    options = DataOptions(write(tmp_path / "rows.jsonl", [calling]))
    with pytest.raises(InputError, match="tool calls"):
        load_examples(options, need_labels=True, as_answers=True)


def test_the_preview_shows_the_answer(cli, tiny_chat, tmp_path):
    data = write(tmp_path / "rows.jsonl", [{"messages": [ASKED, ANSWERED]}])
    _, shown, _ = cli("data", f"model={tiny_chat}", f"data={data}", "algorithm=sft")
    assert "its label: 'So 1,000.'" in shown and "no labels" not in shown


def test_it_follows_a_warm_start_and_rl_is_told_of_its_recipe(sft, cli, tiny_run, tmp_path):
    warm = ["warm_start.steps=1", "warm_start.prompts=1", "warm_start.max_new_tokens=2"]
    assert sft(*warm, "warm_start.spare=0.3", "steps=1", "rollout.prompts=2")[0] == 0
    assert "resuming from" in sft(*warm, "warm_start.spare=0.3", "steps=2", "rollout.prompts=2")[2]
    next_run = ["train", *tiny_run, f"model={tmp_path}/run", "steps=0"]
    said = cli(*next_run, f"out={tmp_path}/a")[2]
    setting = re.search(r"To keep it, set '(recipe=.*keep_bf16.*)'", said)[1]
    status, _, said = cli(*next_run, f"out={tmp_path}/b", setting)
    assert status == 0 and "To keep it" not in said


def test_an_answer_ends_as_the_template_ends_it_if_the_model_stops_there(tiny_chat):
    tokenizer = load_tokenizer(tiny_chat)
    (closer,), end = tokenizer.encode("|"), tokenizer.eos_token_id
    chat, plain = (
        Prompts([], tokenizer, DataOptions(chat_template=c), 9, 1) for c in (True, False)
    )
    assert chat.answer_end([end, closer]) == [closer]  # Gemma's <eos> and <end_of_turn>
    assert chat.answer_end([7]) == plain.answer_end([closer]) == [end]
