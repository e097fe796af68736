"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import re
import runpy
from pathlib import Path

import pytest

from minite.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
HUB_NAME = r'"(Qwen|HuggingFaceTB)/[\w.-]+"'
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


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


def test_the_reference_matches_the_code():
    pages = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, "Run `make reference`, or `.venv/bin/python docs/reference/generate.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
