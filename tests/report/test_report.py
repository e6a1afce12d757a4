"""The report and dumps."""

import json

import pytest
import tensorflow as tf
from harness import (
    assert_computes,
    kernel,
    kernel_arguments,
    kernel_product,
    normal,
    plan,
)

import tf_xopt

X, Y, V = kernel_arguments()


def log_determinant(x):
    return tf.linalg.trace(tf.math.log(tf.linalg.cholesky(kernel(x, x) + tf.eye(x.shape[0]))))


def test_the_report():
    report = tf_xopt.function(kernel_product, memory_limit="40KB").explain(X, Y, V)
    data = json.loads(report.to_json())
    for key in ("peak_bytes_before", "peak_bytes_after", "flops_before", "flops_after"):
        assert data[key] == getattr(report, key) > 0
    assert data["format_version"] == 1
    assert data["largest_tensors"][0]["bytes"] == 4 * 203 * 151 * 3
    assert "harness.py" in data["largest_tensors"][0]["source"]
    assert "limit 40 KB" in str(report)
    assert "Nothing was rewritten" in str(tf_xopt.function(lambda x: -x, disable_passes="all").explain(X))


def test_the_report_says_why_a_tensor_was_left_whole():
    [first, *_] = plan(log_determinant, tf.TensorSpec([5000, 3])).messages("split", "left_alone")
    assert "float32[5000,5000]" in first
    assert "Cholesky" in first


def test_dumps(tmp_path):
    def fn(a):
        return kernel_product(a, a, a)

    fn.__name__ = "../up"
    function = tf_xopt.function(fn, memory_limit="40KB", dump_to=tmp_path / "new folder")
    assert_computes(function(X), fn, X)
    function(normal(5, 3))
    first, second = sorted((tmp_path / "new folder").iterdir())
    assert [path.name for path in tmp_path.iterdir()] == ["new folder"]
    assert "trips=" in (first / "8-split.txt").read_text()
    assert "trips=" not in (second / "8-split.txt").read_text()
    assert "loop i over" in (first / "plan.txt").read_text()
    assert "subgraph cluster" in (first / "8-split.dot").read_text()
    assert json.loads((first / "report.json").read_text())["memory_limit"] == 40_000


def test_a_refusal_says_how_much_the_allocator_keeps():
    def inverse(x):
        return tf.reduce_max(tf.linalg.inv(x))

    def shuffles(x):
        return tf.reduce_max(tf.random.shuffle(tf.random.shuffle(tf.random.shuffle(x))))

    for function, is_said in ((shuffles, True), (inverse, False)):
        with pytest.raises(tf_xopt.MemoryLimitError) as refusal:
            plan(function, tf.TensorSpec([1000, 1000]), memory_limit="1MB", jit_compile=False)
        assert ("kept by libraries and the allocator" in str(refusal.value)) == is_said
