"""The manual's examples run, its links lead somewhere, and it names every setting."""

import re
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest

from minite.support.settings import flatten
from minite.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
HUB_NAME = r'"(Qwen|HuggingFaceTB)/[\w.-]+"'
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, request, tmp_path, monkeypatch):
    """A page's blocks make one script. The demo's model stands in for any from the hub.

    Fragments that cannot run alone are fenced as `py`.
    """
    script = "\n".join(blocks(page, "python"))
    script = re.sub(HUB_NAME, lambda _: repr(str(request.getfixturevalue("smollm"))), script)
    for framework in re.findall(r"minite\.adapters\.(\w+)", script):
        pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(script)
    runpy.run_path("example.py")


def test_the_example_config_loads(tmp_path):
    (text,) = blocks(ROOT / "docs/training.md", "yaml")
    (tmp_path / "run.yaml").write_text(text)
    assert TrainConfig.load(tmp_path / "run.yaml").rollout.max_new_tokens == 16384


def test_every_setting_is_described():
    text = "".join(
        (ROOT / f"docs/{name}.md").read_text() for name in ("training", "data", "losses")
    )
    settings = asdict(TrainConfig.load(None, ["model=m", "data=d"]))
    assert [k for k, _ in flatten(settings) if f"`{k.removeprefix('loss.')}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
