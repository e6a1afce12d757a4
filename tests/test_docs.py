import re
import runpy
import warnings
from pathlib import Path

import pytest
import tensorflow as tf
from harness import imported

import tf_xopt
from scripts.generate_docs import pages
from tf_xopt.cli.main import main
from tf_xopt.rules import reductions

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


def python_in(page):
    """Its blocks in order, on their own lines."""
    parts = re.split(r"(?s)(?<=```python\n)(.*?)(?=```)", page.read_text("utf-8"))
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


MANUAL = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if python_in(page).strip()]


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if page.name != "extending.md"], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / f"{page.stem}_examples.py").write_text(python_in(page), "utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("error", tf_xopt.XoptWarning)
        runpy.run_path(str(script))


def test_the_example_of_a_rule_describes_its_op():
    """It runs among the names of the module that it would be added to, and is not entered in the table."""
    names = {**vars(reductions), "describes": lambda *_: lambda rule: rule}
    exec(python_in(ROOT / "docs/extending.md"), names)
    _, graph = imported(lambda x: tf.cumsum(x, 1), tf.ones([2, 3]))
    [[rows, scanned]] = names["_scan"](next(node for node in graph.nodes if node.op == "Cumsum")).results
    assert rows is not None and scanned is None


def test_the_commands_have_the_flags_that_are_shown(capsys):
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    shown = re.findall(r"(?m)^xopt (\w+) (.*)", text)
    assert shown
    for command, words in shown:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(re.findall(r"--\w+", words)) <= set(re.findall(r"--\w+", capsys.readouterr().out)), words


def test_getting_started_is_short():
    first = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/getting-started.md").read_text("utf-8"))[1]
    assert "optimize_model" in first and len(first.splitlines()) < 20
