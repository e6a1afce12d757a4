import pytest
import tensorflow as tf
from google.protobuf import text_format
from harness import (
    assert_close,
    assert_computes,
    kernel_arguments,
    kernel_product,
    normal,
    op_counts,
    run_graph_def,
)

import tf_xopt

v1 = tf.compat.v1
X, Y, V = kernel_arguments()
V = abs(V)  # nothing cancels, so each entry can be held to its own size
FEEDS, SHAPES = {"x:0": X, "y:0": Y, "v:0": V}, {"x": [203, 3], "y:0": [151, 3], "v": [151, 2]}
WANT = kernel_product(X, Y, V)


def build(finish=lambda result: tf.identity(result, name="out"), product=kernel_product):
    with tf.Graph().as_default() as graph:
        finish(product(*(v1.placeholder(tf.float32, [None, n], name) for name, n in zip("xyv", (3, 3, 2)))))
    return graph.as_graph_def()


def optimize(graph_def, outputs=("out:0",), **options):
    return tf_xopt.optimize_graph_def(graph_def, outputs, SHAPES, **{"memory_limit": "40KB", **options})[0]


def nodes(graph_def):
    return {node.name: node for node in graph_def.node}


@pytest.mark.parametrize("outputs", [["out:0"], ["matmul"], None])
def test_names_and_values_are_kept(outputs, jit):
    original = build()
    before = original.SerializeToString()
    result = optimize(original, outputs, jit_compile=jit)
    assert original.SerializeToString() == before
    assert op_counts(result)["StatelessWhile"] == 1
    assert_close(run_graph_def(result, FEEDS, ["matmul:0" if outputs == ["matmul"] else "out:0"]), [WANT])


def test_several_results_of_one_node_keep_their_names():
    original = build(lambda k: tf.math.top_k(k, 2, name="best"), lambda x, y, v: x @ tf.transpose(y))
    outputs = ["best:1", "best:0"]
    got = run_graph_def(optimize(original, outputs), FEEDS, outputs)
    assert_computes(got, lambda: list(tf.math.top_k(X @ tf.transpose(Y), 2))[::-1])


def test_what_is_not_understood_survives():
    def finish(result):
        with tf.device("/cpu:0"), tf.control_dependencies([tf.no_op("ready")]):
            tf.sin(result, name="out")
        tf.function(tf.cos)(result)

    original = build(finish, tf.function(kernel_product))
    text_format.Merge(
        """node { name: "custom" op: "NotRegistered" input: "out" input: "^ready" device: "/gpu:3"
                  attr { key: "mode" value { s: "x" } } attr { key: "none" value { list {} } } }
           node { name: "after" op: "Neg" input: "custom:2" attr { key: "T" value { type: DT_FLOAT } } }""",
        original,
    )
    nodes(original)["out"].attr["_mine"].i = 7
    result = optimize(original, ["after:0"], memory_limit=None, tensor_size_threshold="40KB")
    assert op_counts(result)["StatelessWhile"] == 1
    assert [nodes(result)[name] for name in ("custom", "after")] == [
        nodes(original)[name] for name in ("custom", "after")
    ]
    out = nodes(result)["out"]
    assert (out.device, out.input[-1], out.attr["_mine"].i) == ("/device:CPU:0", "^ready", 7)
    assert all(function in result.library.function for function in original.library.function)


def test_a_loop_inherits_control_edges_and_devices():
    def product(x, y, v):
        count = v1.get_variable("count", initializer=0)
        with tf.device("/cpu:0"), tf.control_dependencies([count.assign_add(1, read_value=False)]):
            return kernel_product(x, y, v)

    result = optimize(build(product=product))
    [loop] = [node for node in result.node if node.op == "StatelessWhile"]
    assert loop.device == "/device:CPU:0"
    feeds = {name: value.numpy() for name, value in FEEDS.items()}
    with tf.Graph().as_default(), v1.Session() as session:
        tf.graph_util.import_graph_def(result, name="")
        session.run("count/Assign")
        got = [session.run("out:0", feeds), session.run("count/Read/ReadVariableOp:0")]
    assert_close(got, [WANT, tf.constant(1)])


def test_variables_keep_their_initialisers():
    def finish(result):
        tf.multiply(result, v1.get_variable("scale", initializer=2.0, use_resource=False), name="out")
        v1.global_variables_initializer()

    result = optimize(build(finish))
    with tf.Graph().as_default(), v1.Session() as session:
        tf.graph_util.import_graph_def(result, name="")
        session.run("init")
        got = session.run("out:0", {name: value.numpy() for name, value in FEEDS.items()})
    assert_close(got, 2 * WANT)


def test_switch_and_merge_are_left_as_they_are():
    original = build(
        lambda result: tf.raw_ops.Merge(inputs=tf.raw_ops.Switch(data=result, pred=True), name="out")
    )
    result, report = tf_xopt.optimize_graph_def(original)
    assert result == original
    assert "Switch and Merge" in str(report)


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, {"outputs": ["oot:0"]}, "'oot:0' is not in the graph; did you mean 'out'"),
        (None, {"outputs": ["out:3"]}, "'out:3'"),
        (None, {"input_shapes": {"xx": [1]}}, "did you mean 'x'"),
        (None, {"input_shapes": {"x": [5, 4]}}, "does not suit 'x'"),
        (None, {"input_shapes": {**SHAPES, "v": [5, 2]}}, "'matmul' .MatMul. is not valid"),
        (lambda n: n["Exp"].input.append("missing"), {}, "'Exp' needs 'missing'"),
        (lambda n: n["Exp"].input.append("^matmul"), {}, "cycle"),
        (lambda n: n["Exp"].attr.clear(), {}, "'Exp' .Exp. lacks the attribute 'T'"),
    ],
)
def test_bad_input_is_named(damage, arguments, message):
    graph_def = build()
    if damage:
        damage(nodes(graph_def))
    with pytest.raises(ValueError, match=message):
        tf_xopt.optimize_graph_def(graph_def, **arguments)


@pytest.mark.parametrize("shape", [[100, 28, 28], [-1, 28, 28], [78400]])
def test_a_fixed_reshape_of_an_unknown_batch(shape):
    def fn(x):
        return tf.reduce_sum(tf.exp(tf.reshape(x, shape)[..., None] * tf.range(32.0) / 32), -1)

    concrete, x = tf.function(fn).get_concrete_function(tf.TensorSpec([None, 784])), normal(100, 784)
    outputs = [concrete.outputs[0].name]
    graph_def, report = tf_xopt.optimize_graph_def(
        concrete.graph.as_graph_def(), outputs, max_unknown_dim=300, memory_limit="4MB", jit_compile=False
    )
    assert report.peak_bytes_after <= 4e6 < report.peak_bytes_before
    assert_computes(run_graph_def(graph_def, {concrete.inputs[0].name: x}, outputs)[0], fn, x)
