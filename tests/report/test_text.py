"""What a report leads with, and how it ranks and folds the rest."""

import json
import re

import pytest
import tensorflow as tf
from harness import kernel, kernel_product, with_gradients

import tf_xopt
from tf_xopt.pipeline import limits
from tf_xopt.report import names
from tf_xopt.runtime import devices
from tf_xopt.sizes import format_seconds, parse_size

Spec = tf.TensorSpec
POINTS = Spec([16_000, 3]), Spec([16_000, 3]), Spec([16_000, 1])


def network(blocks):
    def loss(x, w):
        for block in range(blocks):
            with tf.name_scope(f"block_{block}"):
                x = tf.matmul(x, w, name="dense")
                x = tf.tanh(x - tf.reduce_mean(x, 0))
        return tf.reduce_sum(x)

    return with_gradients(loss)


def explained(blocks, limit):
    return tf_xopt.function(network(blocks), memory_limit=limit).explain(Spec([8192, 512]), Spec([512, 512]))


def lead(report):
    lines = str(report).split("\n\n")[0].split("\n")
    assert len(lines) <= 10 and max(map(len, str(report).split("\n"))) <= 100
    return " ".join(" ".join(lines).split())


def factor(x):
    return tf.linalg.trace(tf.linalg.cholesky(kernel(x, x) + tf.eye(x.shape[0])))


def test_it_leads_with_the_verdict_the_cost_and_what_to_change():
    report = tf_xopt.function(kernel_product, memory_limit="100MB").explain(*POINTS)
    said, data = lead(report), json.loads(report.to_json())
    assert said.startswith("kernel_product fits its limit of 100 MB.")
    assert f"time about {format_seconds(data['seconds_before'])} -> about" in said and "times as fast" in said
    assert "Gflop" in said and said.endswith(f"To change: {data['advice'][0]}")
    assert data["verdict"] == "fits" and data["advice"][0].startswith("Nothing")
    assert sum(step["seconds"] for step in data["steps"]) == pytest.approx(data["seconds_after"])


def test_the_limit_that_it_advises_is_as_much_faster_as_it_says():
    tight = explained(6, "110MB")
    limit, ratio = re.search(r'memory_limit="(\w+)" it would be ([\d.]+) times as fast', lead(tight)).groups()
    seconds = [json.loads(each.to_json())["seconds_after"] for each in (tight, explained(6, limit))]
    assert seconds[0] / seconds[1] == pytest.approx(float(ratio), rel=0.1)


def test_over_the_default_limit(monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda device: 2 * 10**6)
    with pytest.warns(tf_xopt.XoptWarning) as caught:
        report = tf_xopt.function(factor).explain(Spec([1000, 3]))
    data = json.loads(report.to_json())
    assert lead(report).startswith("factor does not fit the default limit of 1 MB.")
    assert (
        parse_size(re.search("would work is ([^.]|\\.\\d)*B", lead(report))[0][14:]) == data["smallest_limit"]
    )
    assert data["verdict"] == "over_limit" and len(str(caught[0].message)) < 500


def test_unknown_sizes_are_not_said_to_fit():
    report = tf_xopt.function(kernel_product).explain(Spec([None, 3]), *POINTS[1:])
    assert "may not fit" in lead(report) and "[limit]" in lead(report)


def test_it_names_the_tensor_that_keeps_the_peak_up():
    def fn(x):
        return tf.reduce_sum(tf.random.shuffle(kernel(x, x)))

    assert re.search(r"shrink .*float32\[5000,5000\]", lead(tf_xopt.function(fn).explain(Spec([5000, 3]))))


def test_a_large_network_is_folded_and_printed_without_more_plans(monkeypatch):
    monkeypatch.setattr(limits, "_SLOW_TO_PLAN", 100)
    report = explained(12, "200MB")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "run_for_limit", None)
        text, in_a_notebook = str(report), report._repr_html_()
    assert "To change: With memory_limit" in lead(report) and text.count("\n") < 70
    assert re.search(r"202 MB  12 x float32\[8192,512\]  block\*/dense ", text)
    assert "<details" not in in_a_notebook and "block_11/dense" in report.to_html()
    data = json.loads(report.to_json())
    sizes = [tensor["bytes"] for tensor in data["largest_tensors"]]
    assert sizes == sorted(sizes, reverse=True) and len(data["trade_offs"]) > 2
    assert {f"block_{n}/dense" for n in range(12)} < {tensor["name"] for tensor in data["largest_tensors"]}


def test_loops_are_ranked_by_their_time():
    def fn(small, large):
        return [kernel_product(x, x, x) for x in (small, large)]

    text = str(tf_xopt.function(fn, memory_limit="10MB").explain(Spec([3000, 3]), Spec([9000, 3])))
    assert re.findall(r"cut axis[^(]*\(float32\[(\d+)", text) == ["9000", "3000"]


@pytest.mark.parametrize(
    ("layers", "folded"),
    [
        (["dense/MatMul", "dense_17/MatMul"], "dense*/MatMul"),
        (["conv2_block1_1_conv/Conv2D", "conv5_block3_2_conv/Conv2D"], "conv_block_conv*/Conv2D"),
        (["StatefulPartitionedCall_1/h/0/mlp", "StatefulPartitionedCall/h/11/mlp"], "h/*/mlp"),
    ],
)
def test_repeated_layers_share_a_name(layers, folded):
    assert len(set(map(names.unnumbered, layers))) == 1 and names.pattern(layers) == folded


def test_a_short_name_keeps_the_layer():
    name = "gradient_tape/model/encoder/my_block/dropout_3/stateless_dropout/SelectV2"
    assert names.short(name, 48) == "gradient_tape/.../my_block/dropout_3/SelectV2"


def test_a_small_plan_that_the_limit_slows_is_not_said_to_be_the_best():
    points = Spec([300, 3]), Spec([300, 3]), Spec([300, 1])
    report = tf_xopt.function(kernel_product, memory_limit="50KB", jit_compile=False).explain(*points)
    assert "times as long" in lead(report) and "A higher limit would need fewer tiles" in lead(report)
