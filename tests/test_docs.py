import re
from pathlib import Path

from scripts.generate_docs import pages

ROOT = Path(__file__).parents[1]


def test_the_generated_tables_are_current():
    generated = list(pages())
    assert generated
    for path, text in generated:
        assert path.read_text("utf-8") == text, "run scripts/generate_docs.py"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
