"""Whatever a library writes, in whatever encoding, reads back. Damage gives only InputError."""

import contextlib
import csv
import gzip
import io
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minite.data.examples import DataOptions, load_examples
from minite.support.errors import InputError
from minite.support.terminal import printable
from minite.support.yaml_tree import guess_types, parse_yaml
from minite.training.config import TrainConfig

seeded = settings(
    derandomize=True,
    database=None,
    max_examples=60,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

letters = st.sampled_from('",;\t|\n\\{}# ') | st.characters(categories=["L", "N", "S"])
prompts = st.text(letters, max_size=20).map("Q{}?".format)
records = st.builds(
    lambda text, number: {"prompt": text, "label": str(number)}, prompts, st.integers()
)
rows = st.lists(records, min_size=1, max_size=4)
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


def table(delimiter):
    def write(rows):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerows([rows[0], *(row.values() for row in rows)])
        return text.getvalue()

    return write


WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "a.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=1),
    "a.csv": table(","),
    "b.csv": table(";"),
    "a.tsv": table("\t"),
}
names = st.sampled_from(list(WRITERS))


def read(file, content):
    file.write_bytes(content)
    examples = load_examples(DataOptions(file), need_labels=True)
    return [{"prompt": example.prompt, "label": example.label} for example in examples]


@seeded
@given(rows, names, st.sampled_from(UNICODE), st.sampled_from([bytes, gzip.compress]))
def test_written_rows_read_back(tmp_path, rows, name, encoding, pack):
    assert read(tmp_path / name, pack(WRITERS[name](rows).encode(encoding))) == rows


@seeded
@given(rows, names, st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_gives_whole_examples_or_a_message(tmp_path, rows, name, at, cut, noise):
    content = WRITERS[name](rows).encode()
    at %= len(content)
    with contextlib.suppress(InputError):
        got = read(tmp_path / name, content[:at] + noise + content[at + cut :])
        assert got and all(row["prompt"].strip() and row["label"] for row in got)


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1252", "It costs £5"),
        ("cp1252", "naïve"),
        ("cp1252", "Qual è la metà di 8?"),
        ("cp1252", "Il y a 3 élèves à côté"),
        ("cp1252", "Größe: 3 m²"),
        ("cp1251", "Сколько будет 2+2?"),
        ("koi8-r", "Сколько будет 2+2?"),
        ("gbk", "2+2等于多少"),
        ("shift_jis", "2+2はいくつですか"),
        ("cp949", "2+2는 얼마입니까?"),
        ("cp874", "2+2 เท่ากับเท่าไร"),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.tsv"])
@pytest.mark.parametrize("plain_rows", [0, 3000])
def test_code_pages(encoding, prompt, name, plain_rows, tmp_path, capsys):
    rows = [{"prompt": "What is 2+2?", "label": "4"}] * plain_rows
    rows = [*rows, {"prompt": prompt, "label": "4"}]
    assert read(tmp_path / name, WRITERS[name](rows).encode(encoding)) == rows
    assert capsys.readouterr().err.count("in the encoding") == 1


def test_a_bad_byte_does_not_garble_the_rest(tmp_path):
    with pytest.raises(InputError, match="its encoding is not utf-8"):
        read(tmp_path / "a.csv", "prompt,label\ncafé,1\n".encode() + b"caf\xe9,2\n")


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | prompts
trees = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(prompts, inner), max_leaves=8
)


@seeded
@given(trees, st.booleans())
def test_yaml_reads_as_pyyaml_wrote_it(tree, flow):
    assert guess_types(parse_yaml(yaml.safe_dump(tree, default_flow_style=flow), "a")) == tree


@seeded
@given(st.integers(0, 2**31 - 1), st.floats(0, 1e30), st.text().map("Q{}".format))
def test_settings_keep_what_was_typed(steps, lr, text):
    words = [f"steps={steps:,}", f"optim.lr={lr}", f"data.system_prompt={text}"]
    config = TrainConfig.load(None, ["model=m", "data=d", *words])
    assert (config.steps, config.optim.lr, config.data.system_prompt) == (steps, lr, text)


def test_control_characters_are_shown():
    assert printable("é\x1b]0;x\x07\r\x9b\u202e\n\t") == "é\\x1b]0;x\\x07\\r\\x9b\\u202e\n\t"


@pytest.mark.parametrize("label", [[], [""], [None], None, " "])
def test_an_empty_label_is_skipped_in_any_form(label, tmp_path, capsys):
    rows = [{"prompt": "a", "label": "1"}] * 30
    content = WRITERS["a.jsonl"]([*rows, {"prompt": "b", "label": label}]).encode()
    assert read(tmp_path / "a.jsonl", content) == rows
    assert "line 31: 'label'" in capsys.readouterr().err
