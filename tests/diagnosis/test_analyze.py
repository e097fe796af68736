"""`minite analyze` on other frameworks' rollouts."""

import json
import math

import pyarrow.parquet
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence

SAMPLER = [[-1.0, -1.0, -1.0, -1.0], [-1.0, -1.0], [-2.0, -0.5, -1.0]]
LEARNER = [[-1.0, -0.5, -1.25, -1.0], [-3.0, -1.5], [-1.0, -0.5, -9.0]]
MASKS = [[1, 1, 1, 1], [1, 1], [1, 1, 0]]
ADVANTAGES = [1.0, -2.0, 0.5]
GAPS = [0, 0.5, -0.25, 0, -2, -0.5, 1, 0]
RECORDS = [
    {"learner_log_probs": learner, "sampler_log_probs": sampler, "mask": mask, "advantage": a}
    for learner, sampler, mask, a in zip(LEARNER, SAMPLER, MASKS, ADVANTAGES, strict=True)
]
SLIME = {
    "log_probs": [torch.tensor(row) for row in LEARNER],
    "rollout_log_probs": [torch.tensor(row).bfloat16() for row in SAMPLER],
    "loss_masks": [torch.tensor(row) for row in MASKS],
    "advantages": [torch.full([len(m)], a) for m, a in zip(MASKS, ADVANTAGES, strict=True)],
}


def write_jsonl(file, records=RECORDS):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_padded(file):
    def pad(name, value):
        return pad_sequence(SLIME[name], batch_first=True, padding_value=value)

    columns = {
        "old_log_probs": pad("log_probs", math.nan),
        "rollout_log_probs": pad("rollout_log_probs", -math.inf),
        "response_mask": pad("loss_masks", 0),
        "advantages": pad("advantages", 0),
    }
    save_file(columns, file)


SAMPLES = [{name: column[row] for name, column in SLIME.items()} for row in range(3)]
WRITERS = {
    "ours.jsonl": write_jsonl,
    "ours.parquet": lambda f: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), f),
    "verl.safetensors": write_padded,
    "slime.pt": lambda f: torch.save({"format_version": 2, "rank": 0, "samples": SAMPLES}, f),
    "slime_0.pt": lambda f: torch.save({"rollout_id": 0, "rollout_data": SLIME}, f),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_figures_counted_by_hand(name, cli, tmp_path):
    WRITERS[name](tmp_path / name)
    figures = json.loads(cli("analyze", tmp_path, "--json")[1])
    expected = {"responses": 3, "tokens": 8, "mean_abs": 4.25 / 8, "max_abs": 2, "p05": -2}
    expected |= {"q1": 1.5, "q2": 1, "q3": 4, "q4": 0, "asymmetry": 4 / 1.5}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert sum(figures["histogram"]) == 8
    corrections = figures["corrections"]
    truncated = sum(min(math.exp(gap), 2) for gap in GAPS) / 8
    assert corrections["tis"]["mean_weight"] == pytest.approx(truncated)
    assert corrections["icepop"]["dropped_share"] == 1 / 8
    assert corrections["masked_is"]["dropped_share"] == corrections["triage"]["gated_share"] == 0.25
    assert "icepop" in cli("analyze", tmp_path / name)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learner_log_probs": [-1.0]}, "'learner_log_probs' has 1 values"),
        ({"learner_log_probs": [-1.0, math.nan]}, "'learner_log_probs' is nan at token 2"),
        ({"sampler_log_probs": [0.5, -1.0]}, "'sampler_log_probs' is 0.5 at token 1"),
        ({"sampler_log_probs": None}, "'sampler_log_probs' or"),
        ({"mask": "yes"}, "'mask' must hold numbers"),
        ({"advantage": None}, "'advantage' must be in every record or in none"),
    ],
)
def test_bad_input_names_the_record_and_the_field(change, message, cli, tmp_path):
    write_jsonl(tmp_path / "bad.jsonl", [RECORDS[0], RECORDS[1] | change])
    status, _, errors = cli("analyze", tmp_path / "bad.jsonl")
    assert status == 2 and f"bad.jsonl, line 2: {message}" in errors


class Custom:
    pass


def test_a_torch_file_with_objects_is_not_loaded(cli, tmp_path):
    torch.save({"samples": [Custom()]}, tmp_path / "0.pt")
    status, _, errors = cli("analyze", tmp_path / "0.pt")
    assert status == 2 and "could run code" in errors
