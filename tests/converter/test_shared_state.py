"""Signatures of one session's graph that share a stateful op."""

import numpy as np
import pytest
import tensorflow as tf
from harness import kernel_arguments, kernel_product

v1 = tf.compat.v1
X, Y, V = (x.numpy() for x in kernel_arguments())
FLAGS = ["--tensor_size_threshold=40KB", "--jit_compile=false"]


def save(folder, signatures, seed):
    with tf.Graph().as_default(), v1.Session() as session:
        x, noise = v1.placeholder(tf.float32, X.shape, "x"), tf.random.uniform([], seed=seed)
        work = tf.reduce_sum(kernel_product(x, tf.constant(Y), V))
        outputs = {name: tf.stack([noise, work], name=name) for name in "ab"}
        builder = v1.saved_model.Builder(str(folder))
        described = {
            names: v1.saved_model.predict_signature_def({"x": x}, {name: outputs[name] for name in names})
            for names in signatures
        }
        builder.add_meta_graph_and_variables(session, ["serve"], described)
        builder.save()
    return folder


def draws(folder, *runs):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["serve"], str(folder))
        return [[y[0] for y in session.run([f"{name}:0" for name in names], {"x:0": X})] for names in runs]


def test_the_outputs_of_one_run_see_one_draw(xopt, tmp_path):
    source = save(tmp_path / "in", ["ab", "a"], seed=None)
    printed = xopt("convert", source, tmp_path / "out", *FLAGS)
    [[a, b]] = draws(tmp_path / "out", "ab")
    assert a == b
    assert "has state that another signature shares" in printed
    assert "no memory limit" in xopt("convert", source, tmp_path / "out", "--memory_limit=80KB", fails=True)


def test_a_seeded_sequence_goes_on_from_one_signature_to_the_next(xopt, tmp_path):
    source = save(tmp_path / "in", ["a", "b"], seed=1)
    xopt("convert", source, tmp_path / "out", *FLAGS)
    np.testing.assert_array_equal(draws(tmp_path / "out", *"aba"), draws(source, *"aba"))


@pytest.mark.parametrize(("signatures", "seed"), [(["a", "b"], None), (["ab"], 1)])
def test_copies_that_nobody_can_tell_apart_are_made(signatures, seed, xopt, tmp_path):
    printed = xopt("convert", save(tmp_path / "in", signatures, seed), tmp_path / "out", *FLAGS)
    assert printed.count("[split] cut") == len(signatures)
