"""The warning for a dear plan, and time against memory."""

import json
import re

import pytest
import tensorflow as tf
from harness import with_gradients

import tf_xopt
from tf_xopt.sizes import parse_size

SPECS = tf.TensorSpec([8192, 512]), tf.TensorSpec([6, 512, 512])


def step(x, w):
    def loss(w):
        h = x
        for i in range(6):
            h = h @ w[i]
            h = tf.tanh(h - tf.reduce_mean(h, 0))
        return tf.reduce_sum(h)

    return with_gradients(loss)(w)


def explained(limit):
    return tf_xopt.function(step, memory_limit=limit).explain(*SPECS)


def test_a_dear_plan_warns_and_names_a_limit_that_is_cheap():
    with pytest.warns(tf_xopt.XoptWarning, match="times the arithmetic") as caught:
        dear = explained("40MB")
    assert dear.flops_after > 3 * dear.flops_before
    limit = parse_size(re.search(r"limit of (.*) would", str(caught[0].message))[1])
    cheap = explained(limit)
    assert cheap.flops_after <= 1.5 * cheap.flops_before
    assert limit < cheap.peak_bytes_before * 1.5


def test_the_report_shows_time_against_memory():
    report = explained("130MB")
    points = json.loads(report.to_json())["trade_offs"]
    limits = [point["memory_limit"] for point in points]
    assert len(limits) > 2 and limits == sorted(limits)
    assert all(point["peak_bytes"] < point["memory_limit"] for point in points)
    assert points[0]["relative_time"] > points[-1]["relative_time"]
    assert points[limits.index(130 * 10**6)]["flops"] == report.flops_after
    assert "130 MB (this limit)" in str(report) and "130 MB (this limit)" in report.to_html()


def test_a_limit_that_does_not_bind_has_nothing_to_trade():
    assert json.loads(explained("10GB").to_json())["trade_offs"] == []
