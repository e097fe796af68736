"""Prompt files that could be misread in silence."""

import csv
import json
import re
import shutil
import sys

import pytest
from tokenizers import Tokenizer, processors

from minite.cli import main
from minite.data.examples import DataOptions, load_examples
from minite.data.prompts import Prompts, load_tokenizer
from minite.evaluation.tasks import Problems, Sampling
from minite.support.errors import InputError


@pytest.fixture
def read(tmp_path):
    def make(content, name="a.jsonl", need_labels=True, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_text(content)
        return load_examples(DataOptions(tmp_path / name, **options), need_labels=need_labels)

    return make


@pytest.fixture
def minite(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["minite", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


TURNS = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
TEMPLATES = {
    "chatml": TURNS + OPEN,
    "with bos": "{{ bos_token }}" + TURNS + OPEN,
    "default system": "<|go|>system\nBe kind.<|end|>\n" + TURNS + OPEN,
    "plain markers": "{{ bos_token }}[INST] {{ messages[-1].content }} [/INST]",
}


@pytest.fixture
def render(tiny_chat):
    tokenizer = load_tokenizer(tiny_chat)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["<|go|>", "<|end|>"], special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )

    def text(examples, template, **options):
        tokenizer.chat_template = template
        prompts = Prompts(examples, tokenizer, DataOptions("a", **options), 400, 10)
        return tokenizer.decode(prompts.encode(examples[0]))

    return text


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_text_gets_one_bos_and_one_template(name, read, render):
    def again(prompt):
        return render(read([{"prompt": prompt, "label": 1}]), TEMPLATES[name])

    once = again("1+1?")
    assert once.count("1+1?") == 1 and len(once) > 15
    assert again(once) == again(once.removeprefix("<s>")) == once
    assert again([{"role": "user", "content": once}]) == once
    assert again(once.removesuffix("<|go|>assistant\n")) == once
    assert again(once + "So") == once + "So"
    mention = "Is <|go|>user or [INST] a marker?"
    assert again(mention) == once.replace("1+1?", mention)


def test_a_leading_bos_is_not_doubled(read, render):
    examples = read([{"prompt": "<s>1+1?", "label": 1}])
    assert render(examples, None) == "<s>1+1?"
    assert render(examples, TEMPLATES["plain markers"]) == "<s>[INST] 1+1? [/INST]"


def test_an_evaluation_adds_no_instruction_to_rendered_text(tiny_chat, tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nuser:1+1|bot:\n1+1\n")
    tokenizer = load_tokenizer(tiny_chat)
    problems = Problems(
        DataOptions(tmp_path / "a.csv"), None, tokenizer, 99, Sampling(), None, "Go"
    )
    assert list(map(tokenizer.decode, problems.prompts)) == ["user:1+1|bot:", "user:1+1\nGo|bot:"]


def test_a_system_prompt_is_not_dropped_from_rendered_text(read, render):
    examples = read([{"prompt": "<|go|>user\n1+1?<|end|>\n", "label": 1}])
    with pytest.raises(InputError, match=r"data\.system_prompt cannot be added"):
        render(examples, TEMPLATES["chatml"], system_prompt="Add.")


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_rows_tools_and_arguments_reach_the_template(kind, render, tmp_path):
    rows = [
        {"prompt": "a", "tools": [{"name": "add"}], "chat_template_kwargs": {"mood": "calm"}},
        {"prompt": "b", "tools": [{"doc": "?"}], "chat_template_kwargs": {"tone": "x"}},
    ]
    file = tmp_path / f"a.{kind}"
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif kind == "csv":
        with file.open("w", newline="") as out:
            csv.writer(out).writerows([rows[0], *(row.values() for row in rows)])
    else:
        file.write_text("\n".join(map(json.dumps, rows)))
    examples = load_examples(DataOptions(file), need_labels=False)
    template = "{{ tools | tojson }} {{ mood }} {{ tone }} {{ messages[0].content }}"
    text = render(examples, template, chat_template_args={"mood": "loud", "tone": "low"})
    assert text == '[{"name": "add"}] calm low a'


def test_another_column_called_tools_is_left_alone(read):
    assert read([{"prompt": "a", "label": 1, "tools": ["saw"]}])[0].template_args is None


SHARED = [{"from": "system", "value": "Add."}, {"from": "human", "value": "1+1?"}]
SHARED += [{"from": "gpt", "value": "2"}]
ASKED = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1?"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"conversations": SHARED}]),
        ("a.jsonl", [{"conversations": SHARED[1:], "system": "Add."}]),
        ("a.jsonl", [{"prompt": SHARED[:2], "label": 2}]),
        ("a.jsonl", [SHARED, SHARED]),
        ("a.jsonl", [[*ASKED, {"role": "assistant", "content": "2"}]]),
        ("a.json", json.dumps([SHARED, SHARED], indent=1)),
        ("a.csv", f'conversations\n"{SHARED}"\n'),
    ],
    ids=range(7),
)
def test_other_chat_layouts(name, content, read):
    assert {(str(e.prompt), e.label) for e in read(content, name)} == {(str(ASKED), "2")}


def sums(count):
    return [{"prompt": f"{i}+1=", "label": i + 1} for i in range(count)]


@pytest.mark.parametrize(
    "bad", [{"prompt": "a", "label": ""}, {"prompt": "a", "label": None}, {"prompt": " "}, {}]
)
def test_a_few_unusable_rows_are_skipped_aloud(bad, read, capsys):
    rows = sums(8000)
    rows[0] = rows[4999] = bad
    assert len(read(rows)) == 7998
    assert re.search(r"2 of 8,000 rows\n  line 1: .*\n  line 5000: ", capsys.readouterr().err)
    with pytest.raises(InputError, match=r"(?s)line 81: .*20 of 100 rows are unusable.* 5%"):
        read(sums(80) + [bad] * 20)


def test_an_empty_first_label_does_not_hide_the_others(read):
    examples = read([{"prompt": "a", "label": None}, *sums(1)], need_labels=False)
    assert [example.label for example in examples] == ["", "1"]


@pytest.mark.parametrize("bad", ["9" * 200, "half an emoji: \ud83d"], ids=["long", "surrogate"])
def test_a_prompt_that_the_model_cannot_take_is_skipped_aloud(bad, read, tiny_chat, capsys):
    examples = read([*sums(30), {"prompt": bad, "label": 1}])
    prompts = Prompts(examples, load_tokenizer(tiny_chat), DataOptions("a"), 100, 10)
    assert prompts.examples == examples[:30]
    assert "skipping 1 of 31 rows\n  line 31: " in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "user", "content": text}]])
def test_a_huge_prompt_is_refused_before_it_is_tokenised(wrap, read):
    with pytest.raises(InputError, match=r"20,000,000 characters, and the limit is 4,194,304"):
        read([{"prompt": wrap("a " * 10_000_000), "label": 1}])


@pytest.mark.parametrize("labels", [("7,5", "12.000"), ("12.000", "7,5")])
def test_two_number_styles_need_a_decision(labels, read):
    content = "prompt;label\na;{}\nb;{}\n".format(*labels)
    with pytest.raises(InputError, match=r"7,5 .* 12\.000 .*data\.decimal_comma"):
        read(content, "a.csv")
    assert {e.label for e in read(content, "a.csv", decimal_comma=True)} == {"7.5", "12000"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,answer,answer\na,1,2\n"),
        ("a.csv", "prompt,Answer,ANSWER\na,1,2\n"),
        ("a.jsonl", '{"prompt": "a", "answer": 1, "answer": 2}'),
    ],
)
def test_a_repeated_column_is_refused_if_it_is_used(name, content, read):
    with pytest.raises(InputError, match=r"(?i)line \d: the column 'answer' is there twice"):
        read(content, name)
    assert read(content, name, label_key="prompt")[0].label == "a"


def test_braces_in_a_template(read):
    rows = [{"q": "Halve 3", "label": 1}]
    with pytest.raises(InputError, match=r"literal braces, write \{\{a\}\}"):
        read(rows, prompt_template=r"{q} as \frac{a}{b}")
    (example,) = read(rows, prompt_template=r"\text{{q}} as \frac{{a}}{{b}} or \frac{1}{2}")
    assert example.prompt == r"\text{Halve 3} as \frac{a}{b} or \frac{1}{2}"


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "LlamaTokenizer", "GemmaTokenizer"])
def test_ids_are_those_of_tokenizer_json(kind, tiny_chat, tmp_path):
    shutil.copy(tiny_chat / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    text = "What is  2 + 2?\nCafé"
    ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(text, add_special_tokens=False) == ids
    assert tokenizer.decode(ids) == text


def test_hints_name_the_running_commands_option(minite, tiny_chat, tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("prompt,gold\x1b[2J\x9b\na,1\n")
    status, _, error = minite("eval", "--model", tiny_chat, "--data", file)
    assert status == 2 and "Set --label-key to one of: prompt, gold\\x1b[2J\\x9b.\n" in error
    status, _, error = minite("train", f"model={tiny_chat}", f"data={file}")
    assert status == 2 and "Set data.label_key to" in error


def test_too_many_validation_answers_are_refused(minite, tiny_run, tmp_path):
    (tmp_path / "v.jsonl").write_text("\n".join(map(json.dumps, sums(20))))
    status, _, error = minite("train", *tiny_run, f"eval={tmp_path}/v.jsonl", "eval.n=60000")
    assert status == 2 and "at most 1,048,576, got 1,200,000" in error
    model = next(word for word in tiny_run if word.startswith("model")).partition("=")[2]
    words = ["--model", model, "--data", tmp_path / "v.jsonl", "--reward", "exact"]
    status, _, error = minite("eval", *words, "--samples", 60000)
    assert status == 2 and "more than 1,048,576" in error


def test_the_data_command(minite, tiny_chat, tmp_path):
    rows = [{"prompt": "\x1b[2J", "label": "x"}, *sums(40), {"prompt": "a", "label": ""}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "r.py").write_text(
        "def digits(prompts, completions, labels):\n"
        "    return [float(text.isdigit()) for text in completions]\n"
    )
    words = [f"model={tiny_chat}", f"data={tmp_path}/a.jsonl", f"reward={tmp_path}/r.py:digits"]
    words.append("rollout.max_new_tokens=8")
    status, out, _ = minite("data", *words)
    assert status == 0 and "| user:\\x1b[2J|bot:" in out and "line 1: 'x' gets 0.0" in out
    assert "0.976 as it is, 0.000 in" in out

    (summary,) = json.loads(minite("data", *words, "reward=exact", "--json")[1])
    assert summary["rows"] == 41 and summary["skipped"][0]["where"] == "line 42"
    assert summary["tokens"] == {"min": 14, "median": 15, "max": 15}
    assert summary["labels"]["plain"] == 1
