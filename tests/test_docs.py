"""The manual's links resolve, and the README lists every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def read_prose(path):
    """Return the text of the Markdown file `path` without its fenced code."""
    return re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda path: path.name)
def test_every_relative_link_names_a_file_and_one_of_its_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([^)\s]+))?\)", read_prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in PAGES if f"(docs/{page.name}" not in readme] == []
