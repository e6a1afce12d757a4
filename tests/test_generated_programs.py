"""A few of the generator's programs, and what its oracle catches. scripts/fuzz.py runs any number."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from generator import FIRST_ALGEBRA, FIRST_MASK, FIRST_NETWORK, Verdict, judge, lists
from generator.builder import Builder, Size
from generator.program import Program, widest
from generator.reference import Reference
from generator.verdict import compare

BATCH = 20


@pytest.mark.parametrize(
    ("first", "count"),
    [
        (100, BATCH),
        (120, BATCH),
        pytest.param(80, BATCH, marks=pytest.mark.slow),
        pytest.param(140, BATCH, marks=pytest.mark.slow),
        pytest.param(FIRST_NETWORK, 6, marks=pytest.mark.slow),
        (FIRST_ALGEBRA, 8),
        (FIRST_MASK + 5, 5),
    ],
)
def test_generated_programs(first, count):
    verdicts = [judge(number) for number in range(first, first + count)]
    assert not [str(verdict) for verdict in verdicts if verdict.fault]
    assert sum(not verdict.unjudged for verdict in verdicts) >= 0.8 * count
    assert first == FIRST_ALGEBRA or sum(verdict.is_split for verdict in verdicts) >= 0.2 * count


def test_generated_programs_over_three_replicas():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])
    verdicts = [judge(number, strategy) for number in (49, 159, *range(200, 212))]
    assert not [str(verdict) for verdict in verdicts if verdict.fault]
    assert sum("spread" in verdict.passes and not verdict.unjudged for verdict in verdicts) >= 7


# The plan for program 69 leaves a loop exactly no room.
@pytest.mark.parametrize("numbers", [range(60, 70), pytest.param(range(70, 76), marks=pytest.mark.slow)])
def test_generated_loops_over_lists(numbers):
    results = [lists.check_program(number) for number in numbers]
    assert any(result and result.messages("split") for result in results)


def fault_of(written, rewritten, dtype):
    """What the oracle says if one expression, of the operands below, is run in place of the other."""
    n = 32
    p = Builder(np.random.default_rng(0), dtype, "real", [Size([n], "")], n * n, False)
    operands = {name: p.fresh(n, n) for name in "ABH"} | {"v": p.fresh(n, 2), "u": p.fresh(n, 1)}
    operands |= {"X": p.fresh(n, n, data="offset"), "S": p.fresh(n, n, data="slight")}
    operands |= {name: p.fresh(n, n, data="huge") for name in "YZ"}
    operands["Q"] = p.fresh(n, 3, data="orthonormal")
    for name, expression in [("G", "T({H}) @ {H}"), ("I", f"tf.eye({n}, dtype=dtype)"), ("A2", "2 * {A}")]:
        operands[name] = p.define(expression.format(**operands))
    operands |= {f"near_{name}": p.near(operands[name]) for name in ("A", "A2", "G", "I", "Q", "Y")}
    lines = [
        *p.lines,
        *(f"{name} = {operand}" for name, operand in operands.items()),
        "mean = tf.reduce_mean(X, 0, True)",
        f"causal = tf.range({n})[:, None] >= tf.range({n})",
        f"strict = tf.range({n})[:, None] > tf.range({n})",
        "attend = lambda scores: tf.nn.softmax(scores) @ v",
        "skipping = lambda mask, scores: attend(tf.where(mask, scores, -np.inf))",
    ]
    features = ["rows without a value"] * ("finite" in written)
    lines.append(f"return {{'y': {written}}}")
    program = Program(dtype, lines, p.inputs, {}, [0], {"jit_compile": False}, features, False, False, True)
    other = replace(program, lines=[*lines[:-1], f"return {{'y': {rewritten}}}"])
    results = {name: y.numpy().astype(widest(dtype)) for name, y in other.results(*other.instance()).items()}
    verdict = Verdict(0, "executor")
    compare(program, Reference(program), results, verdict)
    assert not verdict.unjudged
    return verdict.fault


SAFE = [
    ("A @ B + A @ H", "A @ (B + H)"),
    ("B @ A - B @ near_A", "B @ (A - near_A)"),
    ("(A - G) @ v", "A @ v - T(H) @ (H @ v)"),
    ("(near_G - G) @ v", "near_G @ v - T(H) @ (H @ v)"),
    ("(I - Q @ T(Q)) @ near_Q", "near_Q - Q @ (T(Q) @ near_Q)"),
    ("(A - near_A + u @ T(u)) @ v", "(A - near_A) @ v + u @ (T(u) @ v)"),
    ("(X - mean) @ B @ v", "(X - mean) @ (B @ v)"),
    ("attend(tf.where(causal, A, -1e9))", "skipping(causal, A)"),
]
UNSAFE = [
    ("(X - mean) @ v", "X @ v - mean @ v"),
    ("(X - X[:1]) @ v", "X @ v - X[:1] @ v"),
    ("(A - near_A) @ v", "A @ v - near_A @ v"),
    ("(near_A2 - 2 * A) @ v", "near_A2 @ v - 2 * (A @ v)"),
    ("(I @ A - near_A) @ v", "I @ (A @ v) - near_A @ v"),
    ("(I - near_I) @ v", "v - near_I @ v"),
    ("(A - near_A + u @ T(u) / 2**44) @ v", "A @ v - near_A @ v + u @ (T(u) @ v) / 2**44"),
    ("tf.reduce_sum(A - near_A, 1)", "tf.reduce_sum(A, 1) - tf.reduce_sum(near_A, 1)"),
    ("(Y - near_Y) @ v", "Y @ v - near_Y @ v"),
    ("S @ Y + S @ Z", "S @ (Y + Z)"),
    ("attend(tf.where(causal, A, -10))", "skipping(causal, A)"),
    ("attend(tf.where(causal, A - 1e10, -1e9))[:-1]", "skipping(causal, A - 1e10)[:-1]"),
    ("attend(A * 1e10 - 1e9 * tf.cast(~causal, dtype))", "skipping(causal, A * 1e10)"),
    (
        "attend(tf.where(strict, A, -1e9))",
        "attend(tf.where(strict, A, -1e9)) * tf.cast(strict[:, :1], dtype)",
    ),
    ("finite(skipping(strict, A))", "attend(tf.where(strict, A, -1e9))"),
]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("written", "rewritten"), SAFE + UNSAFE)
def test_the_oracle_catches_only_unsafe_forms(written, rewritten, dtype):
    assert bool(fault_of(written, rewritten, dtype)) == ((written, rewritten) in UNSAFE)


def test_the_oracle_knows_that_a_mask_swallows_the_scores_of_an_empty_row():
    written = "attend(A + tf.cast(~strict, dtype) * -1e9)"
    assert not fault_of(written, "attend(tf.where(strict, A, -1e9))", "float32")
    assert fault_of(written, "tf.concat([attend(A)[:1], skipping(strict, A)[1:]], 0)", "float32")
