"""The code in the manual runs: each page from top to bottom, in one namespace and an empty folder.

A block fenced as `python hub` downloads, so it runs only with the slow tests. `python notest` never runs.
"""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG = {
    "calibration",
    "models",
    "fine-tuning",
    "lora",
    "memory",
    "training",
}  # ten seconds or more of compiling
BLOCK = re.compile(r"^```python( hub)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pages():
    for page in PAGES:
        downloads = [bool(match[1]) for match in BLOCK.finditer(page.read_text())]
        if not all(downloads):
            yield pytest.param(page, False, id=page.name, marks=[pytest.mark.slow] * (page.stem in LONG))
        if any(downloads):
            yield pytest.param(page, True, id=f"{page.name}, with the Hub", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "hub"), list(pages()))
def test_the_code_on_a_page_runs(page, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for match in BLOCK.finditer(text):
        if hub or not match[1]:
            # Blank lines in front make a traceback give the line of the page.
            exec(compile("\n" * text.count("\n", 0, match.start(2)) + match[2], page, "exec"), namespace)


def test_the_reference_is_what_the_docstrings_say():
    tool = runpy.run_path(str(ROOT / "tools/write_reference.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "Run `make reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
