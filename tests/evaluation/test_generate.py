"""`minite generate`, and how it and `minite eval` ask a run's model."""

import json

import pytest

import minite
from minite.data.prompts import load_tokenizer
from minite.engine.sampler import Sampler
from minite.support.terminal import printable


def test_generate_prints_the_greedy_answer(cli, tiny_chat, tmp_path):
    tokenizer, model = (
        load_tokenizer(tiny_chat),
        minite.Model.from_pretrained(tiny_chat, device="cpu"),
    )
    prompts = [tokenizer.encode(f"user:{text}|bot:") for text in ("hi", "yo")]
    done = Sampler(model).generate(prompts, max_new_tokens=6, temperature=0)
    wanted = [tokenizer.decode(one.tokens, skip_special_tokens=True) for one in done]
    command = "generate", "--model", tiny_chat, "--max-new-tokens", 6, "--device", "cpu"
    assert cli(*command, "--prompt", "hi")[:2] == (0, printable(wanted[0]) + "\n")

    (tmp_path / "two.csv").write_text("id,question\n1,hi\n2,yo\n")
    printed = cli(*command, "--data", tmp_path / "two.csv")[1]
    assert [json.loads(line)["answer"] for line in printed.splitlines()] == wanted
    assert cli(*command, "--data", tmp_path / "two.csv", "--out", tmp_path / "out.jsonl")[1] == ""
    assert (tmp_path / "out.jsonl").read_text() == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --prompt"),
        (["--prompt", " "], "is empty"),
        (["--prompt", "x" * 9000], "too long"),
        (["--data", "a.jsonl", "--out", "./a.jsonl"], "would overwrite the prompts"),
    ],
)
def test_bad_arguments_are_refused(cli, tiny_chat, arguments, message):
    status, _, error = cli("generate", "--model", tiny_chat, *arguments)
    assert status == 2 and message in error


def test_a_run_is_asked_as_it_was_in_training(cli, tiny_run, tiny_chat, tmp_path, monkeypatch):
    settings = "data.system_prompt=Be brief", "data.prompt_template=Q {prompt}", "steps=1"
    settings += "data.chat_template_args.enable_thinking=true", "rollout.stop_tokens=[x]"
    assert cli("train", *tiny_run, *settings)[0] == 0
    (tmp_path / "other.jsonl").write_text('{"problem": "why", "answer": 1}\n')
    tokenizer, asked, generate = load_tokenizer(tiny_chat), [], Sampler.generate

    def spy(self, prompts, *arguments, stop_tokens, **options):
        asked.append((tokenizer.decode(prompts[0]), tokenizer.decode(stop_tokens)))
        return generate(self, prompts, *arguments, stop_tokens=stop_tokens, **options)

    monkeypatch.setattr(Sampler, "generate", spy)
    run = "--model", tmp_path / "run", "--max-new-tokens", 1
    other = "eval", *run, "--data", tmp_path / "other.jsonl", "--reward", "exact"
    for command in (
        ("eval", *run, "--data", tmp_path / "prompts.jsonl"),
        other,
        (*other, "--system-prompt", "", "--prompt-template", "", "--stop-token", ""),
        ("generate", *run, "--prompt", "how"),
    ):
        assert cli(*command)[0] == 0
    assert asked == [
        ("system:Be brief|user:Q 0+0=|bot:hm", "</s>x"),
        ("system:Be brief|user:Q why|bot:hm", "</s>x"),
        ("user:why|bot:hm", "</s>"),
        ("system:Be brief|user:Q how|bot:hm", "</s>x"),
    ]
