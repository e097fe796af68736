import csv
import gzip
import io
import json

import pytest

from minite.data import records
from minite.data.examples import DataOptions, load_examples
from minite.data.order import example_at
from minite.data.prompts import Prompts, load_tokenizer
from minite.support.errors import InputError

ROWS = [
    {"prompt": 'Café: what is "2, + 2"?', "label": "4"},
    {"prompt": "Two lines;\nand € 10?", "label": "10"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "1+1="}]


def table(delimiter=",", header=("prompt", "label"), rows=ROWS):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def load(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    examples = load_examples(DataOptions(str(path), **options), need_labels=True)
    return [{"prompt": example.prompt, "label": example.label} for example in examples]


FORMS = {
    "plain.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "windows.jsonl": LINES.encode("cp1252"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "numbers.jsonl": LINES.replace('"4"', "4").replace('"10"', "10.0"),
    "case.jsonl": LINES.replace('"prompt"', '"Prompt"').replace('"label"', '"LABEL"'),
    "array.json": json.dumps(ROWS, indent=2),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "no-ending": LINES,
    "plain.csv": table(),
    "excel.csv": table(";", ("Prompt", "Label")).replace("\n", "\r\n").encode("cp1252"),
    "title.csv": "Sums, week 3\n\n" + table() + ",\n",
    "utf16.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them_read_alike(name, tmp_path):
    assert load(tmp_path / name, FORMS[name]) == ROWS


@pytest.mark.parametrize(
    ("delimiter", "cell", "setting", "label"),
    [
        (";", "-1250,5", None, "-1250.5"),
        (";", "1.250,5", None, "1250.5"),
        (";", "1\xa0250,5", None, "1250.5"),
        (";", "0,125", None, "0.125"),
        (";", "4,0", None, "4"),
        (";", "1.250", None, "1.250"),
        (";", "(1,2)", None, "(1,2)"),
        (";", "1,234", True, "1.234"),
        (";", "1,234", False, "1,234"),
        (",", "4,7", None, "4,7"),
        (",", "12\u202f000", None, "12000"),
        ("\t", "12.000", True, "12000"),
    ],
)
def test_a_spreadsheets_numbers_become_plain(delimiter, cell, setting, label, tmp_path):
    content = table(delimiter, rows=[{"prompt": "1,5", "label": cell}])
    rows = load(tmp_path / "a.txt", content, decimal_comma=setting)
    assert rows == [{"prompt": "1,5", "label": label}]


@pytest.mark.parametrize(("setting", "warnings"), [(None, 1), (True, 0), (False, 0)])
def test_a_guessed_decimal_comma_is_announced_once(setting, warnings, tmp_path, capsys):
    load(tmp_path / "a.csv", "prompt;label\na;3\nb;1,2\nc;4,5\n", decimal_comma=setting)
    message = capsys.readouterr().err
    assert message.count("data.decimal_comma") == warnings
    assert message.count("line 3: reading the label 1,2 as 1.2") == warnings


def test_verl_layout_in_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    rows = [{"prompt": CHAT, "reward_model": {"ground_truth": "2", "style": "rule"}}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet") == [{"prompt": CHAT, "label": "2"}]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_chat_in_a_table_is_a_chat(write, tmp_path):
    content = table(rows=[{"prompt": write(CHAT), "label": "2"}])
    assert load(tmp_path / "a.csv", content)[0]["prompt"] == CHAT


def test_hugging_face_data_set(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "train.jsonl").write_text(LINES)
    (folder / "test.jsonl").write_text(LINES.splitlines()[1])
    assert load(folder) == ROWS
    assert load(folder, split="test") == ROWS[1:]
    with pytest.raises(InputError, match="split 'dev'"):
        load(folder, split="dev")


def test_a_template_joins_columns_and_leaves_latex_alone(tmp_path):
    content = '{"Body": "a", "Question": "b", "Answer": 51.0}'
    rows = load(tmp_path / "a.json", content, prompt_template=r"{Body} {Question} \boxed{x}")
    assert rows == [{"prompt": r"a b \boxed{x}", "label": "51"}]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("gone.jsonl", None, {}, "does not exist"),
        ("a.jsonl", "", {}, "no records"),
        ("a.jsonl", LINES, {"prompt_key": "promt"}, "line 1.*Did you mean 'prompt'"),
        ("a.jsonl", '{"x": "1", "label": 1}', {}, "Set data.prompt_key to one of: x"),
        ("a.jsonl", LINES + '{"prompt": "x"}', {}, "line 3: there is no column 'label'"),
        ("a.jsonl", LINES + '{"prompt": "x", "label": null}', {}, "line 3: 'label' is empty"),
        ("a.jsonl", LINES + '{"prompt": "x', {}, "line 3: not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": 7, "label": 1}', {}, "line 3: 'prompt' must be text"),
        ("a.jsonl", "// sums\n" + LINES, {}, "line 1: .* at '// sums'.*no comments"),
        ("a.csv", "prompt,label\na,1\n,1\n", {}, "line 3: 'prompt' is empty"),
        ("a.csv", "prompt;label\na;1,234\n", {}, "line 2: .*1.234 or 1234.*data.decimal_comma"),
        ("a.jsonl", '{"label": 1' + "0" * 5000 + "}", {}, "line 1: .* more than 4,300 digits"),
        ("a" * 300, None, {}, "does not exist"),
        ("a.json", "[" * 100_000, {}, "nested too deeply"),
        ("a.csv", "prompt,label\nwhat, me,4\n", {}, "line 2: 3 cells"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], {}, "damaged"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(name, content, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path / name, content, **options)


@pytest.mark.parametrize("name", ["plain.jsonl", "plain.csv"])
def test_a_record_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 20)
    with pytest.raises(InputError, match="under 20 characters"):
        load(tmp_path / name, FORMS[name])


@pytest.mark.parametrize(
    ("name", "count", "label"),
    [
        ("gsm8k/test.jsonl", 1319, "#### 18"),
        ("math500/test.jsonl", 500, r"\frac{\pi}{2} \right)"),
        ("olympiadbench/test.jsonl", 675, "2"),
        ("svamp/test.json", 1000, "51"),
        ("dapo_math_17k/train_6k.jsonl", 6000, "34"),
        ("dapo_math_17k/train_6k.parquet", 6000, "34"),
    ],
)
def test_public_data_sets_load_with_no_settings(name, count, label, shared):
    rows = load(shared / "data" / name)
    assert len(rows) == count and rows[0]["label"].endswith(label)
    if "svamp" in name:
        assert rows[0]["prompt"].startswith("Each pack") and rows[0]["prompt"].endswith("pack?")


def test_each_epoch_meets_every_example_once():
    stream = [example_at(position, 12, seed=3, shuffle=True) for position in range(24)]
    assert sorted(stream[:12]) == sorted(stream[12:]) == list(range(12))
    assert stream[:12] != stream[12:]


@pytest.fixture
def prompts_of(tiny_chat, tmp_path):
    def make(*texts, max_positions=100, **changes):
        file = tmp_path / "prompts.jsonl"
        file.write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
        options = DataOptions(str(file), **changes)
        examples = load_examples(options, need_labels=False)
        return Prompts(examples, load_tokenizer(tiny_chat), options, max_positions, 10)

    return make


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ("1+1=", {}, "user:1+1=|bot:"),
        ("1+1=", {"chat_template": False}, "1+1="),
        ("1+1=", {"chat_template_args": {"enable_thinking": True}}, "user:1+1=|bot:hm"),
        ("1+1=", {"system_prompt": "add"}, "system:add|user:1+1=|bot:"),
        (CHAT, {"system_prompt": "add"}, "system:be brief|user:1+1=|bot:"),
        ([CHAT[1], {"role": "assistant", "content": "so"}], {}, "user:1+1=|assistant:so"),
    ],
)
def test_chat_template(prompt, options, expected, prompts_of):
    prompts = prompts_of(prompt, **options)
    assert prompts.decode(prompts.encode(prompts.examples[0])) == expected


def test_a_long_prompt_is_found_before_it_is_drawn(prompts_of):
    with pytest.raises(InputError, match=r"line 3: the prompt is too long.*100 positions"):
        prompts_of("1", "2", "3" * 90)


def test_pieces_keep_characters_whole(prompts_of):
    prompts = prompts_of("a€b", chat_template=False)
    assert prompts.pieces(prompts.encode(prompts.examples[0])) == ["a", "", "", "€", "b"]


ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
PARTS = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in ASKED]
ANSWERED = [*ASKED, {"role": "assistant", "content": "2"}]


@pytest.mark.parametrize(
    ("name", "content", "prompt"),
    [
        ("numpy.csv", f'prompt,label\n"[{ASKED[0]}\n {ASKED[1]}]",2.0\n', ASKED),
        ("parts.jsonl", json.dumps({"prompt": PARTS, "label": 2}), ASKED),
        ("answered.jsonl", json.dumps({"messages": ANSWERED}), ASKED),
        ("wrapped.json", json.dumps({"data": [{"prompt": "a", "label": 2}]}, indent=1), "a"),
        ("pandas.json", json.dumps({"prompt": {"0": "a"}, "label": {"0": 2.0}}), "a"),
        ("plain.tsv", 'prompt\tlabel\n"Two" is what?\t2\n', '"Two" is what?'),
    ],
)
def test_what_other_tools_write(name, content, prompt, tmp_path):
    (tmp_path / name).write_text(content)
    (example,) = load_examples(DataOptions(str(tmp_path / name)), need_labels=True)
    assert (example.prompt, example.label) == (prompt, "2")


def test_gzipped_parquet(tmp_path):
    import pyarrow.parquet

    file = tmp_path / "a.parquet.gz"
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "label": [2]}), file)
    file.write_bytes(gzip.compress(file.read_bytes()))
    assert load_examples(DataOptions(str(file)), need_labels=True)[0][:2] == ("a", "2")
