"""The manual stays short and current, its links lead somewhere, and the README's figures are on the page of results."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def figures(text):
    """The numbers in its prose. Code, addresses and names such as pythia-70m have none."""
    prose = re.sub(r"```.*?```|`[^`]*`|\]\([^)]*\)|Python [\d.]+", "", text, flags=re.DOTALL)
    return set(re.findall(r"(?<![\w.,-])\d+(?:[.,]\d+)*[kM%]?", prose))


def test_the_manual_has_at_most_15_pages_and_20000_words():
    assert len(MANUAL) <= 15
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 20_000


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_flags_and_columns_are_those_of_the_code():
    reference = runpy.run_path(ROOT / "docs/reference.py")
    assert reference["PAGE"].read_text() == reference["current"](), "Run `./dev python docs/reference.py`."


def test_links_lead_to_a_file_and_a_heading():
    links = [
        (page.parent / target if target else page, anchor)
        for page in (README, ROOT / "CHANGELOG.md", *MANUAL)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links and [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors(path)] == []


def test_the_code_names_only_pages_that_exist():
    folders = ("tempsae", "cli", "benchmarks", "recipes")
    sources = [
        path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".js", ".yaml")
    ]
    named = {name for path in sources for name in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert named and named <= {page.name for page in MANUAL}


def test_every_figure_of_the_readme_is_on_the_page_of_results():
    """All the figures of a paragraph, a bullet or a table's row must be in one section there."""
    sections = [figures(section) for section in (ROOT / "docs/results.md").read_text().split("\n## ")]
    text = re.sub(r"```.*?```", "", README.read_text().split("## Credit")[0], flags=re.DOTALL)
    claims = [claim for claim in re.split(r"\n(?=[\n|-])", text) if figures(claim)]
    assert claims and [claim for claim in claims if not any(figures(claim) <= one for one in sections)] == []
