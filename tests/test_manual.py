import re
from pathlib import Path

import pytest

from feduq.statistics.registry import QUERIES

ROOT = Path(__file__).parents[1]
# What a user reads from start to end. docs/reference/ and the developers' page are for looking things up.
GUIDES = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.name != "design.md")]


def test_the_guides_have_at_most_18000_words():
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in GUIDES}
    assert sum(words.values()) <= 18_000, f"Cut, or move exact rules to docs/reference/. Words: {words}"


@pytest.mark.parametrize("folder", ["src", "examples", "benchmarks"])
def test_the_pages_that_code_names_exist(folder):
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("*.py"))
    pages = set(re.findall(r"docs/[\w/-]+\.md", code))
    assert pages
    assert not [page for page in pages if not (ROOT / page).exists()]


def test_the_links_of_the_readme_lead_somewhere():
    """mkdocs checks those of all other pages."""
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert links
    assert not [link for link in links if not (ROOT / link).exists()]


def test_every_statistic_that_a_site_answers_is_listed():
    pages = (ROOT / "docs/reference" / name for name in ("sites.md", "masks.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert [name for name in QUERIES if f"`{name}`" not in text] == []
