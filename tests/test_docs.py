"""The manual's snippets run, its links lead somewhere, and its reference is current."""

import re
from pathlib import Path

import pytest

from support import reference_page

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text("utf-8") for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def snippets(text):
    """A snippet that belongs inside another program is fenced as `py`, and tested there."""
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(PAGES[p])], ids=lambda p: p.name)
def test_snippets_run_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for snippet in snippets(PAGES[page]):
        exec(compile(snippet, page.name, "exec"), names)


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links():
    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = (page.parent / path).resolve() if path else page.resolve()
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    assert not [
        p.name
        for p in PAGES
        if p.parent.name == "docs" and f"docs/{p.name}" not in PAGES[ROOT / "README.md"]
    ]


def test_the_reference_is_current():
    """If this fails, run `python tests/support/reference_page.py`."""
    assert PAGES[ROOT / "docs/reference.md"] == reference_page.text()
