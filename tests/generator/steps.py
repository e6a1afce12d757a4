"""The steps of which programs are made, by family.

A step takes the builder `p`, the name `a` of its operand and that operand's shape `s`, and gives an
expression. It need not check that it suits the operand: the builder drops a step that raises.
Constants are exact in every type, so that the float64 reference computes the same function.
"""

import math

import numpy as np

_SMOOTH = ["tf.sin", "tf.cos", "tf.tanh", "tf.sigmoid", "tf.nn.softplus", "tf.nn.softsign", "tf.nn.elu", "tf.math.erf", "tf.exp", "tf.exp"]  # fmt: skip
_CONTINUOUS = ["tf.negative", "tf.abs", "tf.square", "tf.nn.relu", "tf.nn.relu6", "tf.identity", "tf.stop_gradient", "tf.math.conj"]  # fmt: skip
_JUMPY = ["tf.sign", "tf.floor", "tf.round", "tf.zeros_like", "tf.ones_like", "tf.bitwise.invert"]
_BINARY = ["tf.add", "tf.subtract", "tf.multiply", "tf.multiply", "tf.maximum", "tf.minimum", "tf.math.squared_difference", "tf.bitwise.bitwise_xor"]  # fmt: skip
_COMPARISONS = ["tf.equal({}, {})", "tf.equal({}, {})", "tf.not_equal({}, {})", "{} > {}", "{} >= {}", "{} < {}", "{} <= {}"]  # fmt: skip


def _compared(p, a, b):
    return p.pick(_COMPARISONS).format(a, b)


def _extreme(p):
    return p.pick(["max", "min"])


def _scaled(p, a):
    """The operand, brought to where smooth functions are not flat."""
    return f"{a} / {2.0 ** max(0, math.ceil(math.log2(p.magnitude(a) + 1e-9)) - 2)}"


def _features(p):
    return p.pick([1, 2, 3, 3, 8, 17, 20, 20, 33, 48])


def _distances(p, x, y):
    forms = ["tf.reduce_sum(({} - {}) ** 2, -1)", "tf.reduce_sum(tf.square({} - {}), -1)"]
    forms += ["tf.reduce_mean(tf.math.squared_difference({}, {}), -1)", "tf.reduce_sum(tf.abs({} - {}), -1)"]
    features = p.shape(y)[-1]
    p.largest = max(p.largest, math.prod(p.shape(x)) * p.shape(y)[0] // max(1, features // 3))
    if math.prod(p.shape(x)) * p.shape(y)[0] > 8 * p.most_elements:
        raise ValueError("too many differences")
    return p.pick([*forms, *forms[:2]]).format(f"{x}[..., None, :]", y)


def _points(p):
    features = _features(p)
    x = p.fresh(p.sizes[0], features)
    return x, x if p.chance(0.15) else p.fresh(p.sizes[1], features)


def _kernel(p, *_):
    distances = p.add(_distances(p, *_points(p)))
    return f"tf.exp(-{distances} / 16)" if p.data == "wide" else f"tf.exp(-{_scaled(p, distances)})"


def _one_hot(p, *_):
    weight = f", {p.fresh()}, tf.zeros([], dtype)" if p.chance(0.3) else ""
    depth = p.pick([p.sizes[1], 64, 70])
    return f"tf.one_hot({p.indices(depth, p.sizes[0])}, {depth}{weight}, dtype=dtype)"


# These take no operand. Each makes a matrix whose rows and columns have the program's first two sizes.
ORIGINS = {
    "outer product": lambda p, *_: f"{p.fresh(p.sizes[0], 1)} * {p.fresh(p.sizes[1])}" + p.pick(["", f" + {p.fresh(1, 1)}"]),
    "scores": lambda p, *_: "tf.matmul({}, {}, transpose_b=True)".format(*_points(p)),
    "distances": lambda p, *_: _distances(p, *_points(p)),
    "kernel": _kernel,
    "wave": lambda p, *_: f"tf.sin({p.fresh(p.sizes[0])}[:, None] {p.pick('*-')} {p.fresh(p.sizes[1])})",
    "one-hot": _one_hot,
    "matrix": lambda p, *_: f"tf.identity({p.fresh(*p.sizes[:2])})",
}  # fmt: skip


def _batched(p, *shape):
    if p.sizes[0].is_open:
        raise ValueError("the first input must start with the rows")
    return p.fresh(*shape)


def _heads(p, *_):
    batch, heads, features = p.pick([1, 2]), p.pick([1, 2, 3]), p.pick([2, 4, 8])
    queries, keys = (_batched(p, batch, n, heads, features) for n in p.sizes[:2])
    return f"tf.einsum('bqhd,bkhd->bhqk', {queries}, {keys}) / 2"


# Origins with batch axes before those two.
BATCHES = {
    "batch of matrices": lambda p, *_: f"tf.identity({_batched(p, *p.pick([[2], [3], [1], [2, 2]]), *p.sizes[:2])})",
    "batch of scores": lambda p, *_: f"{_batched(p, 2, p.sizes[0], 4)} @ T({p.fresh(2, p.sizes[1], 4)})",
    "heads": _heads,
}  # fmt: skip

ELEMENTWISE = {
    "smooth": lambda p, a, s: f"{p.pick(_SMOOTH)}({_scaled(p, a)})",
    "continuous": lambda p, a, s: f"{p.pick(_CONTINUOUS)}({a})",
    "binary": lambda p, a, s: f"{p.pick(_BINARY)}({a}, {p.like(s)})",
    "new axis": lambda p, a, s: f"tf.expand_dims({a}, {p.axis((*s, 1))}) {p.pick('+-*')} {p.fresh(p.size())}",
    "differences": lambda p, a, s: f"{a}[..., None, :] - {p.fresh(p.size(), s[-1])}",
    "add_n": lambda p, a, s: f"tf.add_n([{a}, {a} * {p.like(s)}])",
    "division": lambda p, a, s: f"{a} / (3 + {p.fresh(s[-1])})",
    "bias": lambda p, a, s: f"tf.nn.bias_add({a}, {p.fresh(s[-1])})",
    "range": lambda p, a, s: f"{a} + tf.cast(tf.range({s[-1]}), dtype)",
    "one-hot mask": lambda p, a, s: f"{a} * tf.one_hot({p.indices(s[-1], *s[:-1])}, {s[-1]}, dtype=dtype)",
}


def _masked(p, a, s):
    mask = f"tf.range({s[-2]})[:, None] >= tf.range({s[-1]})"
    reader = p.pick(["tf.nn.softmax", "tf.reduce_max", "tf.reduce_logsumexp"])
    return f"{reader}(tf.where({mask}, {a}, tf.constant({p.pick(['-np.inf', -1024.0])}, dtype)), -1)"


REDUCTIONS = {
    "sum": lambda p, a, s: f"tf.reduce_sum({a}, {p.pick([p.axes(s)] * 5 + [[]])}, {p.chance(0.5)})",
    "extreme": lambda p, a, s: f"tf.reduce_{_extreme(p)}({a}, {p.axes(s)}, {p.chance(0.5)})",
    "centring": lambda p, a, s: f"{a} - tf.reduce_{p.pick(['sum', 'max', 'mean'])}({a}, {p.axes(s)}, True)",
    "statistic": lambda p, a, s: f"tf.{p.pick(['reduce_mean', 'reduce_logsumexp', 'math.reduce_variance'])}({a}, {p.axes(s)})",
    "softmax": lambda p, a, s: f"tf.nn.{p.pick(['softmax', 'log_softmax'])}({_scaled(p, a)}, {p.axis(s)})",
    "masked": _masked,
    "cross-entropy": lambda p, a, s: f"tf.nn.sparse_softmax_cross_entropy_with_logits({p.indices(s[-1], *s[:-1])}, {a})",
    "cumsum": lambda p, a, s: f"tf.cumsum({a}, {p.axis(s)})",
    "segment sum": lambda p, a, s: f"tf.math.unsorted_segment_sum({a}, {p.indices(3, s[0])}, 3)",
}  # fmt: skip


def _einsum(p, a, s):
    """Any pattern: an index may be kept, summed or shared, and repeated where extents allow it."""
    own = list("ijkl"[: len(s)])
    if len(s) > 1 and s[-1] == s[-2] and p.chance(0.15):
        own[-1] = own[-2]
    sizes = {**dict(zip(own, s)), "m": p.size(), "n": p.size()}
    terms, operands = ["".join(own)], [a]
    for _ in range(p.pick([0, 1, 1, 1, 1, 2])):
        term = p.rng.permutation([c for c in sizes if p.chance(0.5 if c in own else 0.2)])
        terms.append("".join(term))
        operands.append(p.fresh(*(sizes[c] for c in term)))
    result = "".join(c for c in p.rng.permutation(sorted(set("".join(terms)))) if p.chance(0.6))
    if math.prod(sizes[c] for c in set("".join(terms))) > 50 * p.most_elements:
        raise ValueError("too much work")
    return f"tf.einsum('{','.join(terms)}->{result}', {', '.join(operands)})"


def _with_vector(p, a, s):
    """The vector lies along any index, and any one index is summed."""
    own = "ijkl"[: len(s)]
    along, summed = p.axis(s), p.pick(own)
    return f"tf.einsum('{own},{own[along]}->{own.replace(summed, '')}', {a}, {p.fresh(s[along])})"


CONTRACTIONS = {
    "einsum": _einsum,
    "einsum with a vector": _with_vector,
    "matmul": lambda p, a, s: f"{a} @ {p.fresh(s[-1], p.pick([p.size(), 1, 2]))}",
    "turned matmul": lambda p, a, s: f"tf.matmul({a}, {p.like(s)}, {p.pick(['transpose', 'adjoint'])}_{p.pick('ab')}=True)",
    "tensordot": lambda p, a, s: f"tf.tensordot({a}, {p.fresh(s[(i := p.axis(s))], p.size())}, [[{i}], [0]])",
    "distances": lambda p, a, s: _distances(p, a, p.fresh(p.size(), s[-1])),
    "solve": lambda p, a, s: f"tf.linalg.triangular_solve(tf.eye({s[-2]}, dtype=dtype) + {p.fresh(s[-2], s[-2], data='whole')} / 64, {a})",
}  # fmt: skip


def _regrouped(p, a, s):
    if any(n.is_open for n in s):
        return f"tf.reshape({a}, {p.pick([[-1], [-1, s[-1]], [s[0], -1], list(s[::-1])])})"
    factors = [f for n in s for f in ([2, n // 2] if n > 2 and n % 2 == 0 else [n])]
    if p.chance(0.2):
        p.rng.shuffle(factors)
    runs = np.split(np.array(factors, int), np.flatnonzero(p.rng.random(len(factors)) < 0.6))
    return f"tf.reshape({a}, {[int(np.prod(run)) for run in runs]})"


LAYOUTS = {
    "reshape": _regrouped,
    "transpose": lambda p, a, s: f"tf.transpose({a}, {(order := p.rng.permutation(len(s)).tolist())}, {order != sorted(order) and p.chance(0.5)})",
    "symmetrising": lambda p, a, s: f"{a} + tf.linalg.matrix_transpose({a})",
    "broadcast": lambda p, a, s: f"tf.broadcast_to({a}, {[p.size(), *s]})",
    "tile": lambda p, a, s: f"tf.tile({a}, {p.rng.integers(1, 3, len(s)).tolist()})",
    "slice": lambda p, a, s: f"{a}[{', '.join(p.pick([':', ':', '1:', ':-2', '::2', '::-1', '-1', 'None']) for _ in s) or '...'}]",
    "concat": lambda p, a, s: f"tf.concat([{a}, {a} * {p.like(s)}], {p.axis(s)})",
    "stack": lambda p, a, s: f"tf.stack([{a}, -{a}], {p.axis(s)})",
    "split": lambda p, a, s: f"tf.subtract(*tf.split({a}, 2, {p.axis(s)}))",
    "unstack": lambda p, a, s: f"tf.unstack({a}, axis={p.pick(i for i, n in enumerate(s) if n < 20 and not n.is_open)})[-1]",
    "pad": lambda p, a, s: f"tf.pad({a}, {p.rng.integers(0, 3, (len(s), 2)).tolist()})",
    "reverse": lambda p, a, s: f"tf.reverse({a}, {p.axes(s)})",
    "gather": lambda p, a, s: f"tf.gather({a}, {p.indices(s[(i := p.axis(s))], *p.pick([[p.size()], [2, p.size()], []]))}, axis={i % len(s)})",
    "band": lambda p, a, s: f"tf.linalg.band_part({a}, {p.pick([-1, 0, 1])}, {p.pick([-1, 0, 1])})",
    "diagonal": lambda p, a, s: f"tf.linalg.{p.pick(['diag', 'diag_part', 'trace'])}({a})",
    "set_diag": lambda p, a, s: f"tf.linalg.set_diag({a}, {p.fresh(*s[:-2], min(s[-2:]))})",
}  # fmt: skip


def _ranked(p, a):
    """XLA's top-k tells zeros of the two signs apart, so whole numbers are moved away from zero."""
    return f"{a} + 99" if p.data == "whole" else a


JUMPS = {
    "jump": lambda p, a, s: f"{p.pick(_JUMPY)}({a})",
    "select": lambda p, a, s: f"tf.where({_compared(p, a, p.like(s))}, {p.like(s)}, {a})",
    "any": lambda p, a, s: f"tf.cast(tf.reduce_{p.pick(['any', 'all'])}({a} > 0, {p.axes(s)}), dtype)",
    "argmax": lambda p, a, s: f"tf.cast(tf.arg{_extreme(p)}({a}, {p.axis(s)}), dtype)",
    "top-k": lambda p, a, s: f"tf.cast(tf.math.top_k({_ranked(p, a)}, {p.pick([1, 2, 3])})[{p.pick([0, 1])}], dtype)",
    "sort": lambda p, a, s: f"tf.cast(tf.{p.pick(['sort', 'argsort'])}({_ranked(p, a)}, direction='{p.pick(['A', 'DE'])}SCENDING')[..., {p.pick([':2', '-2:', '0'])}], dtype)",
}  # fmt: skip


def _one_hot(p, s):
    labels, n = p.indices(s[-1], *s[:-1]), s[-1]
    return p.pick([
        f"tf.one_hot({labels}, {n}, dtype=dtype)",
        f"tf.where(tf.equal({labels}[..., None], tf.range({n})), tf.ones([], dtype), 0)",
        f"(1 - tf.cast(tf.not_equal({labels}[..., None], tf.range({n})), dtype))",
        f"tf.gather(tf.eye({n}, dtype=dtype), {labels})",
    ])  # fmt: skip


# Entries of the operand, unchanged, in a shape that broadcasts against it.
PARTS = {
    "its extreme": lambda p, a, s: f"tf.reduce_{_extreme(p)}({a}, {p.axes(s)}, True)",
    "its leading extreme": lambda p, a, s: f"tf.reduce_{_extreme(p)}({a}, {p.pick([0, None])})",
    "one row's extreme": lambda p, a, s: f"tf.reduce_{_extreme(p)}({a}, {p.axis(s)})[{p.pick(['0', '-1', ':1'])}]",
    "its extreme, turned": lambda p, a, s: f"tf.reduce_{_extreme(p)}({a}, {p.pick([-1, -2])})[..., {p.pick([':, None', 'None, :'])}]",
    "its diagonal": lambda p, a, s: p.pick([f"tf.linalg.diag_part({a})", f"tf.einsum('...ii->...i', {a})"]) + p.pick(["[..., None]", "[..., None, :]"]),
    "its gathered entries": lambda p, a, s: f"tf.gather({a}, {p.indices(s[-1], *s[:-1], 1)}, batch_dims={len(s) - 1})",
    "its gathered row": lambda p, a, s: f"tf.gather({a}, {p.indices(s[(i := p.axis(s))], 1)}, axis={i % len(s)})",
    "its masked sum": lambda p, a, s: f"tf.reduce_sum({a} * {_one_hot(p, s)}, -1, True)",
    "its slice": lambda p, a, s: f"{a}[{p.pick(['0', '-1:', '..., :1', '..., -1:', '::-1'])}]",
    "its transpose": lambda p, a, s: f"tf.linalg.matrix_transpose({a})",
    "its k-th largest": lambda p, a, s: f"tf.math.top_k({a}, {p.pick([1, 2, 3])}).values[..., -1:]",
    "its k-th smallest": lambda p, a, s: f"tf.sort({a})[..., 1:2]",
}  # fmt: skip


def _ratio(p, a, b):
    """XLA multiplies by the reciprocal of a divisor that is broadcast, and then x / x need not be 1."""
    return f"({b}) / {a}" if p.is_compiled else f"{a} / {b}"


# Where a value `a` and its part `b` meet in something discontinuous, or that has a discontinuous gradient.
_HINGES = ["tf.nn.relu({} - {})", "tf.abs({} - {})", "tf.maximum({}, {})"]
MEETINGS = {
    "comparison": lambda p, a, b: f"tf.cast({_compared(p, a, b)}, dtype)",
    "threshold": lambda p, a, b: f"tf.where({_compared(p, a, b)}, {a}, {p.fresh()})",
    "sign of a difference": lambda p, a, b: f"{p.pick(['tf.sign', 'tf.floor', 'tf.math.ceil'])}({a} - {b})",
    "difference against zero": lambda p, a, b: f"tf.cast({_compared(p, f'{b} - {a}', 0)}, dtype)",
    "ratio": lambda p, a, b: p.pick(["tf.floor({})", "tf.cast({} >= 1, dtype)"]).format(_ratio(p, a, b)),
    "first match": lambda p, a, b: f"tf.cast(tf.argmax(tf.cast({a} >= {b}, dtype), -1), dtype)",
    "argmax of a clip": lambda p, a, b: f"tf.cast(tf.argmax(tf.minimum({a}, {b}), -1), dtype)",
    # Only the gradient jumps. The last term gives the value room for the rounding of its operands.
    "hinge": lambda p, a, b: p.pick(_HINGES).format(a, b) + f" + {a} / 8",
}  # fmt: skip


def _exponential(p, a, s):
    """Reaches nearly the largest number of the type, or nearly the smallest."""
    reach = p.pick([0.91, 0.91, 0.5]) * math.log(p.dtype.max)
    if p.chance(0.5):
        return f"tf.exp({p.pick([1, 1, -1]) * math.floor(reach) - 2} + 2 * tf.tanh({_scaled(p, a)}))"
    return f"tf.exp({a} * {float(np.float32(reach / max(p.magnitude(a), 1e-30)))})"


def _normalised(p, a, s):
    total = f"tf.reduce_{p.pick(['sum', 'sum', 'max', 'mean'])}({a}, {p.pick([-1, -1, p.axis(s)])}, True)"
    return p.pick([f"{a} / {total}", f"{a} / {total}", f"{a} * (1 / {total})"])


def _weighted_average(p, a, s):
    weights = p.add(_normalised(p, p.add(_exponential(p, a, s)), s))
    values = p.fresh(s[-1], p.pick([1, 2, p.size()]), data=p.pick(["large", "small", "wide"]))
    return p.pick([f"{weights} @ {values}", f"tf.reduce_sum({weights} * {values}[:, 0], -1)"])


RANGE = {
    "huge exponential": _exponential,
    "normalising": _normalised,
    "weighted average": _weighted_average,
    "scaling": lambda p, a, s: f"{a} {p.pick('*/')} {p.fresh(*p.pick([s[-1:], ()]), data=p.pick(['large', 'small', 'spread']))}",
}  # fmt: skip
