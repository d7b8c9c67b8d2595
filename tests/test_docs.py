"""The docs' Python examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_python_examples_run(tmp_path, tiny_model, monkeypatch, capsys, real):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(code if real else code.replace("pythia-70m-deduped", str(tiny_model)), {})
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("explained variance", "delayed", "prompts of held-out", "--topk 500"))


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
