"""`minite gap`, the alignment check, the monitor and `minite report`."""

import base64
import json
from html.parser import HTMLParser

import pytest
import torch

import minite
from minite.diagnosis.alignment import first_difference
from minite.diagnosis.traces import trace_decoding, trace_forward
from minite.diagnosis.transformers_learner import TransformersLearner
from minite.training.monitor import Monitor

PROMPT, RESPONSE = list(range(3, 40)), list(range(50, 60))


@pytest.fixture
def gap(cli, tiny_run, tiny_chat, tmp_path):
    def run(*arguments):
        sources = ["--model", tiny_chat, "--data", tmp_path / "prompts.jsonl", "--limit", 3]
        status, output, errors = cli("gap", *sources, "--max-new-tokens", 12, "--json", *arguments)
        assert status != 2, errors
        return status, json.loads(output)

    return run


def test_gap_is_zero_unless_the_sides_differ(gap, device):
    status, figures = gap("--device", device)
    assert status == figures["max_abs"] == 0 and 6 < figures["tokens"] <= 72
    for other in (["--recipe", "nvfp4-tensor"], ["--sampler-recipe", "bf16"]):
        status, figures = gap("--device", device, *other)
        assert status == 0 < figures["mean_abs"] < figures["max_abs"]


def test_only_the_top_of_the_ladder_has_no_gap(gap, device):
    gaps = {row["name"]: row["mean_abs"] for row in gap("--ladder", "--device", device)[1]["rows"]}
    assert gaps.pop("all aligned") == 0 and len(gaps) == 8 and min(gaps.values()) > 0
    assert gaps["W4A16, other kernels"] < gaps["W4A4, other kernels"] / 2
    assert gaps["BF16, other kernels"] < gaps["NVFP4 sampler, BF16 learner"] / 5


@pytest.mark.parametrize("layout", ["ours", "slime"])
def test_outside_rollouts_are_scored_again(layout, cli, tiny_chat, tmp_path):
    model = minite.Model.from_pretrained(tiny_chat)
    records = []
    for done in minite.Sampler(model).generate([PROMPT], 3, 8, temperature=0.7, ignore_eos=True):
        log_probs = (done.log_probs - 0.25).tolist()
        ours = {"prompt_ids": PROMPT, "response_ids": done.tokens, "log_probs": log_probs}
        slime = {"tokens": PROMPT + done.tokens, "rollout_log_probs": log_probs}
        records.append(json.dumps(ours if layout == "ours" else slime))
    (tmp_path / "rollouts.jsonl").write_text("\n".join(records))
    arguments = ["--rollouts", tmp_path / "rollouts.jsonl", "--temperature", 0.7, "--device", "cpu"]
    figures = json.loads(cli("gap", "--model", tiny_chat, *arguments, "--json")[1])
    assert figures["tokens"] == 24
    assert figures["mean"] == pytest.approx(0.25) == pytest.approx(figures["max_abs"], abs=1e-5)


def test_alignment_names_where_another_recipe_parts(gap, device):
    assert gap("--align", "--device", device) == (0, {"aligned": True})
    for recipe, operation in (("bf16", "qkv_proj"), ("nvfp4,kv_cache=fp8", "attention")):
        status, found = gap("--align", "--device", device, "--sampler-recipe", recipe)
        assert (status, found["layer"], found["position"]) == (1, 0, 0)
        assert found["operation"] == f"self_attn.{operation}"


@pytest.mark.parametrize(
    ("parameter", "layer", "operation"),
    [
        ("model.layers.1.input_layernorm.weight", 1, "input_layernorm"),
        ("model.layers.1.self_attn.v_proj.weight", 1, "self_attn.qkv_proj"),
        ("model.layers.0.self_attn.o_proj.weight", 0, "self_attn.o_proj"),
        ("model.layers.0.mlp.up_proj.weight", 0, "mlp.gate_up_proj"),
        ("model.layers.0.mlp.down_proj.weight", 0, "mlp.down_proj"),
    ],
)
def test_a_planted_weight_fault_is_found(parameter, layer, operation, tiny_folder):
    sound, faulty = (minite.Model.from_pretrained(tiny_folder()) for _ in range(2))
    with torch.no_grad():
        faulty.get_parameter(parameter)[5] *= -1
    tokens, decoded = trace_decoding(sound, PROMPT, max_new_tokens=5)
    found = first_difference(decoded, trace_forward(faulty, PROMPT, tokens))
    assert (found.layer, found.operation, found.position) == (layer, operation, 0)
    assert found.differing_values == 1


def test_a_fault_at_one_token_is_found_in_transformers(tiny_folder):
    ours = trace_forward(minite.Model.from_pretrained(tiny_folder(), "bf16"), PROMPT, RESPONSE)
    theirs = TransformersLearner.load(tiny_folder(), torch.device("cpu"))
    assert first_difference(trace_forward(theirs, PROMPT, RESPONSE), ours, tolerance=0.05) is None

    def spoil(module, inputs, output):
        output[0, 41] *= 1.5

    theirs.module.model.layers[1].self_attn.o_proj.register_forward_hook(spoil)
    found = first_difference(trace_forward(theirs, PROMPT, RESPONSE), ours, tolerance=0.05)
    assert (found.layer, found.operation, found.position) == (1, "self_attn.o_proj", 41)
    assert found.relative_error == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"gap_mean_abs": 0.14, "entropy": 0.6}, None),
        ({"gap_mean_abs": 0.16}, "the mean gap has risen from 0.1 early in the run to 0.16"),
        ({"gap_q3": 14}, "the asymmetry ratio has risen from 1 early in the run to 1.4"),
        ({"entropy": 0.4}, "entropy has fallen"),
        ({"entropy": 2.5}, "entropy has risen"),
    ],
)
def test_the_monitor_warns_at_the_end_of_a_window(change, warning):
    healthy = {"gap_mean_abs": 0.1, "gap_p05": -0.2, "gap_q1": 10, "gap_q3": 10, "entropy": 1}
    monitor = Monitor()
    assert not any(monitor.observe(step) for step in [healthy] * 75 + [healthy | change] * 24)
    warnings = monitor.observe(healthy | change)
    assert [text.startswith(warning) for text in warnings] == ([True] if warning else [])
    assert monitor.tail_threshold == pytest.approx(-0.2)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_loads_nothing_and_keeps_text_as_text(cli, tiny_run, tmp_path):
    markup = "<script>alert(1)</script> & <b>"
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": markup, "label": markup}))
    other = tmp_path / "a <i>$run$"
    cli("train", *tiny_run)
    cli("train", *tiny_run, f"out={other}", "rollout.recipe=bf16")
    assert cli("report", tmp_path / "run", other, "--out", tmp_path / "page.html")[0] == 0
    page = Page((tmp_path / "page.html").read_text())
    assert markup in page.text and other.name in page.text
    assert not {"script", "b", "i", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 3 and all(source.startswith("data:image/") for source in sources)
    gaps = {attributes["title"] for _, attributes in page.tags if "title" in attributes}
    assert "0" in gaps and len(gaps) > 5
    status, _, errors = cli("report", tmp_path)
    assert status == 2 and "not a run's folder" in errors


def test_the_report_of_a_run_without_a_gap_draws_what_moved(cli, tiny_run, tmp_path):
    (tmp_path / "parts.py").write_text(
        "def pay(prompts, completions, labels):\n"
        "    return [{'score': sum(map(ord, c)) % 7, 'size': len(c)} for c in completions]\n"
    )
    settings = [*tiny_run, f"reward={tmp_path}/parts.py:pay", "kl_weight=0.1"]
    settings += [f"eval.path={tmp_path}/prompts.jsonl", "eval.limit=2"]
    cli("train", *settings)
    cli("train", *settings, "steps=3", "optim.lr=1e-3")
    assert cli("report", tmp_path / "run", "--out", tmp_path / "page.html")[0] == 0
    page = Page((tmp_path / "page.html").read_text())
    by_step, _by_time = (attributes["src"] for _, attributes in page.tags if "src" in attributes)
    drawn = base64.b64decode(by_step.partition(",")[2]).decode()
    titles = ["Validation reward", "Reward: size", "KL to", "Gradient norm", "Truncated", "rate"]
    assert [title for title in titles if title not in drawn] == []
    assert "|gap|" not in drawn and "gap was exactly 0" in page.text
    assert "Clipped" not in drawn and "Clipped tokens" in page.text
    assert "After step 2, changed optim.lr: 0.003 -> 0.001" in page.text
