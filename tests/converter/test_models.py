"""SavedModels and MetaGraphs through `xopt convert`."""

import functools
import re
import subprocess
import sys

import pytest
import tensorflow as tf
from comparison import assert_computes
from google.protobuf import text_format
from harness import assert_close, kernel_arguments, kernel_product, normal, op_counts, run_graph_def

import tf_xopt
from tf_xopt.tf_internals import SavedModel

v1 = tf.compat.v1
X, Y, V = kernel_arguments()
WANT = kernel_product(X, Y, V)
FLAGS = ["--memory_limit=80KB", "--max_unknown_dim=300"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def loops_in(folder):
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return op_counts(saved.meta_graphs[0].graph_def)["StatelessWhile"]


def test_every_signature_is_converted_and_the_rest_is_kept(save, xopt, tmp_path, jit):
    source, out = save(), tmp_path / "out"
    before = contents(source)
    printed = xopt("convert", source, out, *FLAGS, f"--jit_compile={jit}", "--verify")
    assert printed.count("[split] cut") == 2
    assert float(re.search(r"largest difference is (\S+),", printed)[1]) < 1e-2
    first = contents(out)
    xopt("convert", source / "saved_model.pb", out, *FLAGS, f"--jit_compile={jit}")
    assert (contents(source), contents(out)) == (before, first)
    loaded = tf.saved_model.load(str(out))
    loaded.v.assign(2 * V)
    x = normal(777, 3)
    got = [loaded.signatures["serving_default"](x=x)["output_0"], loaded.product(x)]
    assert_computes(got, lambda: [2 * kernel_product(x, Y, V)] * 2)
    assert_close(
        loaded.signatures["described"](x=X),
        {"text": tf.constant("words"), "total": 2 * tf.reduce_sum(WANT)},
        1e-4,
    )


def test_the_result_runs_within_the_limit_without_tf_xopt(tmp_path, xopt):
    """As written, the kernel matrix is 576 MB."""
    model, spec = tf.Module(), tf.TensorSpec([None, 3])
    model.f = tf.function(lambda x: kernel_product(x, x, x), [spec])
    tf.saved_model.save(model, str(tmp_path / "in"), model.f)
    for jit in ("true", "false"):
        xopt(
            "convert",
            tmp_path / "in",
            tmp_path / jit,
            "--memory_limit=50MB",
            "--max_unknown_dim=12000",
            f"--jit_compile={jit}",
        )
    code = """if True:
        import resource, sys, tensorflow as tf
        tf.function(tf.exp, jit_compile=True)(1.0)
        served = [tf.saved_model.load(path).signatures["serving_default"] for path in ("true", "false")]
        for signature in served:
            signature(x=tf.ones([5, 3]))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for signature in served:
            assert float(signature(x=tf.ones([12000, 3]))["output_0"][-1, 0]) == 12000
        assert "tf_xopt" not in sys.modules
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) * (1 if sys.platform == "darwin" else 1024) < 2 * 50e6


def test_a_pinned_input_takes_no_other_shape(save, xopt, tmp_path):
    xopt("convert", save(), tmp_path / "out", FLAGS[0], "--input_shape=x:203x3")
    signature = tf.saved_model.load(str(tmp_path / "out")).signatures["serving_default"]
    assert_computes(signature(x=X)["output_0"], kernel_product, X, Y, V)
    with pytest.raises(tf.errors.InvalidArgumentError):
        signature(x=normal(300, 3))


def test_saving_a_module_that_holds_a_wrapped_function(save, jit):
    path = save(
        wrap=functools.partial(tf_xopt.function, memory_limit="80KB", max_unknown_dim=300, jit_compile=jit)
    )
    loaded = tf.saved_model.load(str(path))
    assert loops_in(path)
    assert_computes(
        [loaded.product(X), loaded.signatures["serving_default"](x=X[:7])["output_0"]],
        lambda: [kernel_product(x, Y, V) for x in (X, X[:7])],
    )


def test_failures_name_the_cause_and_lose_nothing(save, xopt, tmp_path):
    source, out = save(), tmp_path / "out"
    xopt("convert", source, out)
    before = contents(out)
    assert re.search(
        r"(?s)unknown.*'x'.*--max_unknown_dim", xopt("convert", source, out, FLAGS[0], fails=True)
    )
    assert "did you mean 'x'" in xopt("convert", source, out, "--input_shape=xx:1x3", fails=True)
    assert "lie within the input" in xopt("convert", source, source / "inner", fails=True)
    assert "is not a SavedModel" in xopt("convert", source, out / "variables", fails=True)
    assert "without a saved_model.pb" in xopt("convert", out / "assets", tmp_path / "other", fails=True)
    assert contents(out) == before


@pytest.fixture
def old_model(tmp_path):
    """TensorFlow 1's kind, with a variable, a saver and a training step."""
    with tf.Graph().as_default(), v1.Session() as session:
        x, v = (
            v1.placeholder(tf.float32, [None, 3], "x"),
            v1.get_variable("v", initializer=V.numpy(), use_resource=False),
        )
        y = tf.identity(kernel_product(x, tf.constant(Y.numpy()), v), name="y")
        v1.assign_add(v, tf.reduce_sum(y) + v, name="train")
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def({"points": x}, {"y": y})
        builder = v1.saved_model.Builder(str(tmp_path / "old"))
        builder.add_meta_graph_and_variables(session, ["serve", "mine"], {"serving_default": signature})
        builder.save()
    # On protobuf 5, TensorFlow's own text form leaves quotes in constants unescaped.
    binary = tmp_path / "old/saved_model.pb"
    binary.with_suffix(".pbtxt").write_bytes(
        text_format.MessageToBytes(SavedModel.FromString(binary.read_bytes()))
    )
    binary.unlink()
    return tmp_path / "old"


def test_a_session_s_model_keeps_its_names_and_tags(old_model, xopt, tmp_path, jit):
    assert "tiles of" in xopt("convert", old_model, tmp_path / "out", *FLAGS, f"--jit_compile={jit}")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["serve", "mine"], str(tmp_path / "out"))
        got = [session.run("y:0", {"x:0": X.numpy()}) for _ in range(2)]
        session.run("train:0", {"x:0": X.numpy()})
    assert_computes(got, lambda: [kernel_product(X, Y, V)] * 2)


@pytest.mark.parametrize("flags", [[], ["--outputs=y"]])
def test_a_meta_graph(old_model, xopt, tmp_path, flags):
    [meta_graph] = text_format.Parse((old_model / "saved_model.pbtxt").read_text(), SavedModel()).meta_graphs
    (tmp_path / "in.META").write_bytes(meta_graph.SerializeToString())
    printed = xopt("convert", tmp_path / "in.META", tmp_path / "out.pbtxt", *FLAGS, *flags, "--verify")
    assert float(re.search(r"largest difference is (\S+),", printed)[1]) < 1e-4
    result = text_format.Parse((tmp_path / "out.pbtxt").read_text(), v1.MetaGraphDef())
    assert op_counts(result.graph_def)["StatelessWhile"] == 1
    assert (result.saver_def, result.signature_def) == (meta_graph.saver_def, meta_graph.signature_def)


def test_a_tfcompile_configuration_cuts_the_graph(xopt, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.sin(v1.placeholder(tf.float32, [None, 3]), "x")
        tf.cos(tf.identity(kernel_product(x, tf.constant(Y.numpy()), V.numpy()), "y"))
    (tmp_path / "in").write_bytes(graph.as_graph_def().SerializeToString())
    (tmp_path / "config").write_text(
        'feed { id { node_name: "x" } shape { dim { size: 203 } dim { size: 3 } } } '
        'fetch { id { node_name: "y" } }'
    )
    assert "tiles of" in xopt(
        "convert", tmp_path / "in", tmp_path / "out", "--config", tmp_path / "config", FLAGS[0]
    )
    [got] = run_graph_def(v1.GraphDef.FromString((tmp_path / "out").read_bytes()), {"x:0": X}, ["y:0"])
    assert_computes(got, kernel_product, X, Y, V)


@pytest.mark.parametrize(("step", "message"), [(1, "limit of 1,000,000 nodes"), (0, "'f0' calls itself")])
def test_calls_that_expand_without_end(step, message, xopt, tmp_path):
    def call(name, number):
        callee = f'attr {{ key: "f" value {{ func {{ name: "f{number}" }} }} }}'
        return f'{{ name: "{name}" op: "PartitionedCall" {callee} }}'

    functions = [
        f'function {{ signature {{ name: "f{i}" }} '
        f"node_def {call('a', i + step)} node_def {call('b', i + step)} }}"
        for i in range(40)
    ]
    (tmp_path / "in").write_text(f"node {call('top', 0)} library {{ {' '.join(functions)} }}")
    assert message in xopt("convert", tmp_path / "in", tmp_path / "out", fails=True)
