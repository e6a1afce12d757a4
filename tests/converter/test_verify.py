"""`xopt convert --verify`: what it can feed, what it lets pass and what it catches."""

import base64
import codecs
import json
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_xopt
from tf_xopt.converter import files, sessions

Spec = tf.TensorSpec
RNG = np.random.default_rng(1)
X, IDS = RNG.standard_normal([7, 3]), np.arange(7) % 5
TABLE = RNG.standard_normal([50, 8]).astype("float32")


def attend(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4) @ x


def graph_file(path, fn, *specs):
    graph = tf.function(fn, autograph=False).get_concrete_function(*specs).graph
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def saved(path, fn, *specs):
    module = tf.Module()
    module.f = tf.function(fn, specs, autograph=False)
    tf.saved_model.save(module, str(path), module.f)
    return path


def example(row):
    message = tf.train.Example()
    message.features.feature["x"].float_list.value.extend(row)
    message.features.feature["id"].int64_list.value.append(0)  # so that it can end in a zero byte
    return message.SerializeToString(deterministic=True)


def write_records(path, rows, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            writer.write(example(row))


def parsed(examples):
    return tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([3], tf.float32)})["x"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    module, path = tf.Module(), tmp_path_factory.mktemp("verify") / "model"
    module.scale = tf.Variable(RNG.standard_normal([5, 1]), dtype=tf.float32)
    specs = [Spec([None, 3], name="x"), Spec([None], tf.int32, name="ids")]
    signatures = {
        "serving_default": tf.function(
            lambda x, ids: x * tf.gather(module.scale, ids), specs, autograph=False
        ),
        "parse": tf.function(
            lambda examples: parsed(examples) * 2, [Spec([None], tf.string)], autograph=False
        ),
    }
    tf.saved_model.save(module, str(path), signatures)
    return path


@pytest.fixture
def fed(monkeypatch):
    """What the models were given, by the ends of the tensors' names."""
    feeds, run = {}, sessions.run

    def watched(model, index, outputs, values, *rest):
        feeds.update({name.rpartition("_")[2].removesuffix(":0"): value for name, value in values.items()})
        return run(model, index, outputs, values, *rest)

    monkeypatch.setattr(sessions, "run", watched)
    return feeds


@pytest.fixture
def converts_to(monkeypatch):
    """Makes the conversion give another model, as a fault in it would."""
    return lambda path: monkeypatch.setattr(
        "tf_xopt.converter.models.convert", lambda *_: (files.read(path), [])
    )


ROWS = [{"x": x, "ids": i} for x, i in zip(X.tolist(), IDS.tolist())]
COLUMNS = {"x": X.tolist(), "ids": IDS.tolist()}
REQUESTS = {
    "rows": json.dumps({"signature_name": "serving_default", "instances": ROWS}).encode(),
    "columns": codecs.BOM_UTF8 + json.dumps({"inputs": COLUMNS}, indent=1).replace("\n", "\r\n").encode(),
    "bare": json.dumps(COLUMNS).encode("utf-16"),
}


@pytest.mark.parametrize("form", ["keys", "tensors", "single", *REQUESTS])
def test_every_form_of_arrays_feeds_the_same(form, model, fed, xopt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("keys.npz", x=X, ids=IDS)
    np.savez_compressed("tensors.npz", **{"serving_default_x:0": X, "serving_default_ids": IDS * 1.0})
    np.save("x.npy", X), np.save("a=b.npy", IDS)
    (tmp_path / "request").write_bytes(REQUESTS.get(form, b""))
    flags = {"single": ["--samples=x=x.npy", "--samples", "ids=a=b.npy"]}.get(form)
    with pytest.warns(tf_xopt.XoptWarning, match="'parse' cannot be run on random inputs"):
        xopt(
            "convert", model, "out", *flags or ["--samples", "request" if form in REQUESTS else f"{form}.npz"]
        )
    np.testing.assert_array_equal(fed["x"], X.astype("float32"), strict=True)
    np.testing.assert_array_equal(fed["ids"], IDS.astype("int32"), strict=True)


@pytest.mark.parametrize("form", ["", "GZIP", "ZLIB", "b64", "features"])
def test_every_form_of_examples_feeds_the_same(form, model, fed, xopt, tmp_path):
    path = tmp_path / "data"
    if form == "b64":
        path.write_text(
            json.dumps({"instances": [{"b64": base64.b64encode(example(x)).decode()} for x in X]})
        )
    elif form == "features":
        path.write_text(json.dumps({"context": {"id": 0}, "examples": [{"x": x} for x in X.tolist()]}))
    else:
        write_records(path, [*X, *X], form)
    printed = xopt("convert", model, tmp_path / "out", f"--samples=parse={path}", "--max_unknown_dim=7")
    assert "  parse: data\n  serving_default: random inputs" in printed
    read = tf.train.Example.FromString
    assert list(map(read, fed["examples"])) == [read(example(x)) for x in X]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": X}, "no value for its input 'ids'"),
        ({"xs": X, "ids": IDS}, "no input 'xs', only 'ids', 'x'"),
        ({"x": X.T, "ids": IDS}, "'x' has the shape (None, 3), not (3, 7)"),
        ({"x": X, "ids": IDS + 0.5}, "int32, which cannot hold 0.5"),
        ({"x": X, "ids": IDS + 2**31}, "int32, which cannot hold 2147483648"),
        ({"x": X * 1e300, "ids": IDS}, "float32, which cannot hold"),
        ({"x": np.array([{}]), "ids": IDS}, "pickled objects"),
        ({"x": X, "ids": IDS + 9}, "cannot be run on s.npz to verify it (indices["),
        (b"", "it is empty"),
        (b"1,2,3\n", "it is not an .npz or .npy file, a TFRecord"),
        (b"PK\x03\x04 cut short", "not a zip file"),
        (b'{"instances": [', "line 1 column 16"),
        (b'{"x": [[1, 2, 3], [1]], "ids": [0, 0]}', "rows of equal length"),
        (b'{"x": [[1, null, 3]], "ids": [0]}', "takes float32 numbers"),
        (b'{"instances": [{"x": 1}, {"ids": 1}]}', "instance 1 names ['ids']"),
        (b'{"signature_name": "prase", "instances": [""]}', "did you mean 'parse'"),
        (b"[[1, 2, 3]]", "say which this is, as in --samples=NAME=FILE"),
        (None, "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_samples_name_the_cause(content, message, model, xopt, tmp_path):
    if isinstance(content, dict):
        np.savez(tmp_path / "s.npz", **content)
    elif content is not None:
        (tmp_path / "s.npz").write_bytes(content)
    assert message in xopt("convert", model, tmp_path / "out", "--samples", tmp_path / "s.npz", fails=True)
    assert not (tmp_path / "out").exists()


def test_other_refusals(model, xopt, tmp_path):
    out, data = tmp_path / "out", tmp_path / "data"
    assert "give real inputs with --samples=FILE" in xopt("convert", "--verify", model, out, fails=True)
    assert "not a relative error" in xopt("convert", model, out, "--tolerance=1%", fails=True)
    write_records(data, X)
    data.write_bytes(data.read_bytes()[:-5])
    assert "cut short after record 6" in xopt("convert", model, out, "--samples", data, fails=True)
    graph = graph_file(tmp_path / "graph", tf.sin, Spec([]))
    assert "would overwrite the input" in xopt("convert", graph, data, "--samples", data, fails=True)


def scaled(x):
    """Its first entry is a million million times its last."""
    return x * [1e6, 1, 1e-6]


def drawn_beside(fn):
    return lambda x: [tf.random.normal([3]) + x, fn(x)]


FAULTS = {
    "small beside large": (scaled, lambda x: scaled(x) * [1, 1, 1.001], "in 1 of 3 entries: at [2]"),
    "nan": (scaled, lambda x: scaled(x) * [1, np.nan, 1], "at [1] it is nan"),
    "no nan": (lambda x: x * [1, np.nan, 1], lambda x: x * 1, "and was nan"),
    "other infinity": (lambda x: abs(x) / 0, lambda x: -abs(x) / 0, "it is -inf, and was inf"),
    "float64": (lambda x: tf.constant(1.0, tf.float64), lambda x: tf.constant(1 + 1e-8, tf.float64), "1e-10"),
    "hash": (lambda x: tf.constant(2**62), lambda x: tf.constant(2**62 + 1), f"it is {2**62 + 1}"),
    "negative": (lambda x: tf.constant([-1, 5]), lambda x: tf.constant([1, 5]), "it is 1, and was -1"),
    "index": (lambda x: tf.argmax(x), lambda x: tf.argmin(x), "it is 1, and was 2"),
    "boolean": (lambda x: x > 0, lambda x: x > 0.5, "it is False, and was True"),
    "string": (lambda x: tf.constant(b"a\0"), lambda x: tf.constant(b"a"), r"it is b'a', and was b'a\x00'"),
    "complex": (lambda x: tf.complex(x, x), lambda x: tf.complex(x, -x), "in 3 of 3 entries"),
    "shape": (lambda x: x[:2], lambda x: x[:1], "is float32[1], and was float32[2]"),
    "error": (lambda x: x + 0, lambda x: tf.debugging.check_numerics(x / 0, "no"), "once converted"),
    "beside a draw": (drawn_beside(tf.sin), drawn_beside(tf.tanh), "'output_1'"),
}


@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_result_fails_and_leaves_the_output_alone(name, converts_to, xopt, tmp_path):
    *pair, message = FAULTS[name]
    store = saved if name == "beside a draw" else graph_file
    right, wrong = (store(tmp_path / str(i), fn, Spec([3], name="x")) for i, fn in enumerate(pair))
    out = store(tmp_path / "out", lambda x: -x, Spec([]))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    converts_to(wrong)
    assert message in xopt("convert", right, "--verify", out, fails=True)
    assert contents() == before


def test_the_tolerance_can_be_set(converts_to, xopt, tmp_path):
    right = graph_file(tmp_path / "right", lambda x: x * 1, Spec([9]))
    converts_to(graph_file(tmp_path / "near", lambda x: x * 1.00001, Spec([9])))
    assert "--tolerance=1e-06" in xopt("convert", right, tmp_path / "out", "--tolerance=1e-6", fails=True)
    xopt("convert", right, tmp_path / "out", "--tolerance", "0", fails=True)
    converts_to(graph_file(tmp_path / "far", lambda x: x * 1.005, Spec([9])))
    assert "Verified" in xopt("convert", right, tmp_path / "out", "--tolerance=.01")


def centred(x):
    """All that is left is rounding."""
    return tf.reduce_sum(attend(x) - tf.reduce_mean(attend(x), 0), 0)


def tied(x):
    """In exact arithmetic, all of a row's scores are equal."""
    scores = tf.stack([tf.reduce_sum(attend(x) * 3, 1), tf.reduce_sum(attend(x), 1) * 3], 1)
    return [tf.argmax(scores, 1), tf.nn.relu(scores[:, 0] - scores[:, 1])]


REORDERED = {
    "cancelling": (centred, Spec([300, 8])),
    "ties": (tied, Spec([300, 8])),
    "integer inputs": (lambda ids: centred(tf.gather(TABLE, tf.cumsum(ids) % 50)), Spec([300], tf.int32)),
    "half inside": (lambda x: tf.cast(attend(tf.cast(x, tf.bfloat16)), tf.float32), Spec([300, 8])),
    "examples": (lambda examples: centred(parsed(examples)), Spec([300], tf.string)),
}


@pytest.mark.parametrize("name", REORDERED)
def test_what_rounding_explains_passes(name, xopt, tmp_path):
    write_records(tmp_path / "data", RNG.standard_normal([300, 3]))
    flag = f"--samples={tmp_path / 'data'}" if name == "examples" else "--verify"
    printed = xopt(
        "convert", saved(tmp_path / "in", *REORDERED[name]), tmp_path / "out", "--memory_limit=150KB", flag
    )
    assert "the largest difference is 0," not in printed


def test_rounding_in_variables_is_allowed_for(xopt, tmp_path):
    module = tf.Module()
    module.table = tf.Variable(TABLE)
    module.f = tf.function(
        lambda ids: centred(tf.gather(module.table, tf.cumsum(ids) % 50)), [Spec([300], tf.int32)]
    )
    tf.saved_model.save(module, str(tmp_path / "in"), module.f)
    printed = xopt("convert", tmp_path / "in", tmp_path / "out", "--memory_limit=150KB", "--verify")
    assert "the largest difference is 0," not in printed


def test_a_saver_is_not_run(xopt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        tf.sin(v1.placeholder(tf.float32, [3]) * v1.get_variable("v", [3]))
        v1.train.Saver()
    (tmp_path / "in").write_bytes(graph.as_graph_def().SerializeToString())
    assert "the largest difference is 0," in xopt("convert", "in", "out", "--verify")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_what_verifies_nothing_is_said(xopt, tmp_path):
    def fn(x):
        return {"drawn": tf.random.normal([3]) + x, "fixed": tf.sin(x), "void": tf.sqrt(-1 - x * x)}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xopt("convert", saved(tmp_path / "in", fn, Spec([3])), tmp_path / "out", "--verify")
    drawn, void = (str(each.message) for each in caught if each.category is tf_xopt.XoptWarning)
    assert "'drawn' of the signature 'serving_default' is drawn at random" in drawn
    assert "'void' of the signature 'serving_default' has no finite entry" in void


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")
def test_an_original_that_does_not_fit(xopt, tmp_path, monkeypatch):
    """As written, it has matrices of 1.6 GB."""
    monkeypatch.setattr(sessions, "free_bytes", lambda: 10**9)
    source = saved(tmp_path / "in", attend, Spec([None, 2], name="x"))
    flags = ["--memory_limit=20MB", "--verify"]
    assert "Unknown sizes were 5,000" in xopt(
        "convert", source, tmp_path / "out", *flags, "--max_unknown_dim=20000"
    )
    error = xopt("convert", source, tmp_path / "new", *flags, "--input_shape=x:20000x2", fails=True)
    assert "needs more memory than is free; use a larger machine" in error
    assert not (tmp_path / "new").exists()
