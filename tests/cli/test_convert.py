import codecs
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from converter.test_graph_def import FEEDS, WANT, build
from google.protobuf import text_format
from harness import assert_close, op_counts, run_graph_def

import tf_xopt
from tf_xopt.cli.main import main

v1 = tf.compat.v1
SHAPE_FLAGS = ["--input_shape=x:203x3", "--input_shape", "y:151x3", "--input_shape=v:151x2"]
TEXT = text_format.MessageToString(build())
FILES = {
    "graph.pb": build().SerializeToString(),
    "graph.pbtxt": TEXT.encode(),
    "grâph from windows.PB": codecs.BOM_UTF8 + f"# é\n{TEXT}".replace("\n", "\r\n").encode(),
    "powershell": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_convert(name, tmp_path, capsys):
    (tmp_path / name).write_bytes(FILES[name])
    for out in ("a.pb", "b.pb", "c.pbtxt"):
        assert (
            main(
                ["convert", str(tmp_path / name), str(tmp_path / out), "--memory_limit", "40KB", *SHAPE_FLAGS]
            )
            == 0
        )
    assert "tiles of" in capsys.readouterr().out
    assert (tmp_path / "a.pb").read_bytes() == (tmp_path / "b.pb").read_bytes()
    result = v1.GraphDef.FromString((tmp_path / "a.pb").read_bytes())
    assert result == text_format.Parse((tmp_path / "c.pbtxt").read_text(), v1.GraphDef())
    assert_close(run_graph_def(result, FEEDS, ["out:0"]), [WANT])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", [], "in.pb: it is empty"),
        (FILES["graph.pb"][:-30], [], "in.pb: it is neither"),
        (b"node { nme: 1 }", [], "in.pb: it is not a valid text GraphDef: 1:8"),
        (None, [], "in.pb: No such file"),
        (FILES["graph.pb"], ["--memry_limit=1MB"], "did you mean --memory_limit"),
        (FILES["graph.pb"], ["--input_shape=x:3by4"], "NAME:1000x3"),
    ],
    ids=["empty", "truncated", "text", "missing", "flag", "shape"],
)
def test_a_failed_conversion_says_why_in_one_line_and_touches_nothing(
    content, flags, message, tmp_path, capsys
):
    if content is not None:
        (tmp_path / "in.pb").write_bytes(content)
    (tmp_path / "out.pb").write_text("before")
    assert main(["convert", str(tmp_path / "in.pb"), str(tmp_path / "out.pb"), *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "out.pb").read_text() == "before"


def test_a_refusal_keeps_its_lines(tmp_path, capsys):
    (tmp_path / "in.pb").write_bytes(FILES["graph.pb"])
    with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
        tf_xopt.optimize_graph_def(build(), memory_limit="1MB")
    assert main(["convert", str(tmp_path / "in.pb"), str(tmp_path / "out.pb"), "--memory_limit=1MB"]) == 1
    assert capsys.readouterr().err == f"xopt: error: {tmp_path / 'in.pb'}: {refusal.value}\n"
    assert not (tmp_path / "out.pb").exists()


def test_the_script_converts_too_and_leaves_stderr_empty(tmp_path):
    (tmp_path / "in").write_bytes(FILES["graph.pb"])
    script = Path(__file__).parents[2] / "scripts/convert_graphdef.py"
    words = [sys.executable, script, "--verify", "in", "out", "--memory_limit=40KB", *SHAPE_FLAGS]
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    run = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert "Verified on random inputs" in run.stdout
    assert op_counts(v1.GraphDef.FromString((tmp_path / "out").read_bytes()))["StatelessWhile"] == 1


def test_help_does_not_import_tensorflow():
    code = (
        "import atexit, sys, tf_xopt.cli.main as c; "
        "atexit.register(lambda: print('tensorflow' in sys.modules)); c.main()"
    )
    out = subprocess.run(
        [sys.executable, "-c", code, "convert", "--help"], capture_output=True, text=True, check=True
    ).stdout
    assert "--memory_limit" in out
    assert out.endswith("False\n")
