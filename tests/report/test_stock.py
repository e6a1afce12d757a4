"""The figure for stock's memory, against what the benchmarks measured."""

import json

import pytest
import tensorflow as tf
from harness import kernel_product

import tf_xopt
from benchmarks import estimates
from tf_xopt.tf_internals import TENSORFLOW

MEASURED = estimates.measured()
# One for each thing that stock does and a plan cannot count on, among those that are quick to build.
QUICK = "kernel_matvec", "knn_l1", "attention", "chamfer_grad", "block_diagonal", "gram_matrix"


@pytest.mark.skipif(TENSORFLOW < (2, 22), reason="they were measured on TensorFlow 2.22")
@pytest.mark.filterwarnings("ignore::tf_xopt.XoptWarning")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MEASURED]
)
def test_it_is_within_one_and_a_half_times(name):
    assert 1 / 1.5 <= estimates.report(name).peak_bytes_before / MEASURED[name] <= 1.5


def test_the_limit_is_still_guarded_by_the_cautious_count():
    """Stock stores the kernel matrix alone, which would fit. A plan also counts the differences."""
    specs = [tf.TensorSpec([4000, width]) for width in (3, 3, 1)]
    function = tf_xopt.function(kernel_product, memory_limit="400MB", enable_passes_only="split")
    data = json.loads(function.explain(*specs).to_json())
    assert data["peak_bytes_before"] < 0.85 * 400e6 < data["counted_bytes_before"]
    assert any("loop" in entry for entry in data["entries"])


def test_a_mask_before_a_long_sum_is_stored():
    def fn(labels, weights):
        return tf.reduce_sum(tf.cast(labels[:, None] == labels, tf.float32) * weights, 1)

    report = tf_xopt.function(fn).explain(tf.TensorSpec([4000], tf.int32), tf.TensorSpec([4000]))
    assert report.peak_bytes_before == pytest.approx(4 * 4000**2, rel=0.1)
