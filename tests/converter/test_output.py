"""A command replaces its own result, and no other file."""

import os
import shutil
import signal

import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.saved_model import fingerprinting_utils

from tf_xopt.tf_internals import SavedModel


class Scaler(tf.Module):
    def __init__(self, weight, words):
        self.weight, self.words = tf.Variable(weight), tf.saved_model.Asset(str(words))

    @tf.function(input_signature=[tf.TensorSpec([])], autograph=False)
    def f(self, x):
        return {"y": x * self.weight, "words": tf.io.read_file(self.words)}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, weight in (("a", 2.0), ("b", 3.0)):
        (root / f"{name}.txt").write_text(name)
        model = Scaler(weight, root / f"{name}.txt")
        tf.saved_model.save(model, str(root / name), model.f)
    return root


@pytest.fixture
def source(originals, tmp_path):
    return shutil.copytree(originals / "b", tmp_path / "source")


@pytest.fixture
def out(originals, tmp_path):
    """Holds another model."""
    return shutil.copytree(originals / "a", tmp_path / "out")


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.readlink()
        if path.is_symlink()
        else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def served(folder):
    model = tf.saved_model.load(str(folder))
    results = model.f(1.0)
    return float(results["y"]), results["words"].numpy()


def test_only_the_old_model_is_replaced(source, out, xopt, tmp_path):
    names = ["NOTES.txt", ".git/HEAD", "assets/mine.txt", "assets.extra/warmup", "variables/variables.bak"]
    stale = ["saved_model.pbtxt", "keras_metadata.pb", "variables/variables.data-00001-of-00002"]
    put(out, dict.fromkeys(names + stale, "mine"))
    put(source, dict.fromkeys(["NOTES.txt", "assets.extra/warmup", "assets.extra/new", "LICENSE"], "theirs"))
    (out / "empty").mkdir()
    (out / "data").symlink_to(source)
    (out / "LICENSE").symlink_to(tmp_path / "nowhere")
    before, inputs = snapshot(out), snapshot(source)
    printed = xopt("convert", source, out, "--verify")
    after = snapshot(out)
    assert served(out) == (3, b"b")
    assert before.keys() - after.keys() == {*stale, "assets/a.txt"}
    assert after.keys() - before.keys() == {"assets/b.txt", "assets.extra/new"}
    assert all(after[name] == before[name] for name in [*names, "data", "LICENSE"])
    assert snapshot(source) == inputs
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]
    assert printed.count("Kept ") == 3
    assert f"Kept {out / 'NOTES.txt'}" in printed


def test_the_fingerprint_is_that_of_the_converted_model(save, out, xopt, tmp_path):
    source = save()
    for folder in (out, tmp_path / "again"):
        xopt("convert", source, folder, "--memory_limit=80KB", "--max_unknown_dim=300")
    assert (out / "fingerprint.pb").read_bytes() == (tmp_path / "again/fingerprint.pb").read_bytes()
    fingerprinting_utils.write_fingerprint(str(tmp_path / "again"))
    read = tf.saved_model.experimental.read_fingerprint
    old, ours, tensorflow_s = (read(str(folder)) for folder in (source, out, tmp_path / "again"))
    assert ours == tensorflow_s
    assert ours.saved_model_checksum != old.saved_model_checksum
    assert ours.checkpoint_hash == old.checkpoint_hash


def test_a_text_model_keeps_no_stale_fingerprint(source, out, xopt):
    binary = source / "saved_model.pb"
    binary.with_suffix(".pbtxt").write_bytes(
        text_format.MessageToBytes(SavedModel.FromString(binary.read_bytes()))
    )
    binary.unlink()
    xopt("convert", source, out)
    assert served(out) == (3, b"b")
    assert not (out / "fingerprint.pb").exists()


def test_a_damaged_model_is_replaced(source, out, xopt):
    put(out, {"saved_model.pb": "damaged"})
    xopt("convert", source, out)
    assert served(out) == (3, b"b")
    assert (out / "assets/a.txt").read_text() == "a"


def user_s_file_has_an_asset_s_name(source, out):
    put(out, {"assets/b.txt": "mine"})


def user_s_file_has_a_folder_s_name(source, out):
    shutil.rmtree(out / "assets")
    put(out, {"assets": "mine"})


def variables_are_elsewhere(source, out):
    (out / "variables").symlink_to(shutil.move(out / "variables", out.parent / "checkpoint"))


def input_links_to_the_output(source, out):
    (source / "saved_model.pb").replace(out / "saved_model.pb")
    (source / "saved_model.pb").symlink_to(out / "saved_model.pb")


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (user_s_file_has_an_asset_s_name, "b.txt, and another file or a link is in the way"),
        (user_s_file_has_a_folder_s_name, "b.txt, and another file or a link is in the way"),
        (variables_are_elsewhere, "lies behind a link"),
        (input_links_to_the_output, "the input is linked to"),
    ],
)
def test_a_conflict_changes_nothing(arrange, message, source, out, xopt, tmp_path):
    arrange(source, out)
    before = snapshot(tmp_path)
    assert message in xopt("convert", source, out, fails=True)
    assert snapshot(tmp_path) == before


def test_links_that_do_no_harm(source, out, xopt, tmp_path):
    shutil.rmtree(out / "variables")
    (out / "variables").symlink_to(source / "variables")
    (out / "saved_model.pb").symlink_to(shutil.move(out / "saved_model.pb", tmp_path / "first.pb"))
    (source / "all").symlink_to(tmp_path)
    (source / "broken").symlink_to("nowhere")
    first, inputs = (tmp_path / "first.pb").read_bytes(), snapshot(source)
    xopt("convert", source, out)
    assert served(out) == (3, b"b")
    assert (out / "variables").is_symlink()
    assert ((tmp_path / "first.pb").read_bytes(), snapshot(source)) == (first, inputs)


@pytest.mark.parametrize("failing", [0, 3, 6, 9])
def test_a_failure_half_way_is_undone(failing, source, out, xopt, tmp_path, monkeypatch):
    put(source, {"assets.extra/warmup": "theirs"})
    before, moves, replace = snapshot(tmp_path), [], os.replace

    def unreliable(old, new):
        moves.append(new)
        if len(moves) == failing + 1:
            raise OSError(28, "No space left on device", str(new))
        replace(old, new)

    monkeypatch.setattr(os, "replace", unreliable)
    assert "No space left" in xopt("convert", source, out, fails=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("at", [0, 4, 9])
def test_a_signal_half_way_is_undone(at, source, out, xopt, tmp_path, monkeypatch):
    before, moves, replace = snapshot(tmp_path), [], os.replace

    def interrupted(old, new):
        replace(old, new)
        moves.append(new)
        if len(moves) > at:  # and again while the moves are undone
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        xopt("convert", source, out)
    signal.signal(signal.SIGINT, previous)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("command", [["explain", "--output"], ["aot", "--emit=hlo"]])
def test_a_file_is_not_written_over_an_input(command, source, xopt, tmp_path):
    put(tmp_path, {"config": 'fetch { id { node_name: "StatefulPartitionedCall" } }'})
    before = snapshot(tmp_path)
    for path in (source / "variables/variables.index", source / "assets/b.txt", tmp_path / "config"):
        words = [command[0], source, command[1], path, "--config", tmp_path / "config"]
        assert "would overwrite the input" in xopt(*words, fails=True)
    assert snapshot(tmp_path) == before


def test_a_report_keeps_its_file_s_mode_and_replaces_no_pipe(source, xopt, tmp_path):
    (tmp_path / "report").touch(0o600)
    xopt("explain", source, "--output", tmp_path / "report")
    assert (tmp_path / "report").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    assert "a pipe" in xopt("explain", source, "--output", tmp_path / "pipe", fails=True)
    assert (tmp_path / "pipe").is_fifo()


def test_aot_replaces_its_own_files_and_not_their_namesakes(source, xopt, tmp_path, monkeypatch):
    def compile_stand_in(frozen, folder, cpp_class):
        put(folder, {"model.h": cpp_class, "model.o": ""})
        return "0 B"

    monkeypatch.setattr("tf_xopt.converter.aot._compile", compile_stand_in)
    assert "XLA has no strings" in xopt("aot", source, tmp_path / "built", fails=True)
    graph = tf.function(tf.exp, autograph=False).get_concrete_function(tf.TensorSpec([])).graph
    (model := tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    for name in ("First", "Second"):
        xopt("aot", model, tmp_path / "built", f"--cpp_class={name}")
    assert (tmp_path / "built/model.h").read_text() == "Second"
    assert sorted(os.listdir(tmp_path / "built")) == ["build.sh", "model.h", "model.o"]
    put(tmp_path / "project", {"model.h": "mine", "build.sh": "mine"})
    assert "holds other files" in xopt("aot", model, tmp_path / "project", fails=True)
    assert snapshot(tmp_path / "project") == {"model.h": b"mine", "build.sh": b"mine"}
