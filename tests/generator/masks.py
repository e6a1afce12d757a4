"""Steps that blank entries by their indices and then read them, as attention does."""

import math

from generator.products import applied, product, scaled_down
from generator.reference import MASKED


def _compared_ranges(p, rows, columns):
    kind = p.pick(["", "", "", ", dtype=tf.int64", ", dtype=tf.float32"])
    i, j = f"tf.range({rows}{kind})[:, None]", f"tf.range({columns}{kind})"
    offset = p.pick([0, 0, 0, 1, -1, 3, -5, columns - rows, int(columns), -int(rows)])
    than, width = p.pick([">=", ">=", ">", "<=", "<"]), p.pick([1, 2, 4, 5, 8, 16])
    forms = [
        *[f"{i} {than} {j}", f"{i} + {offset} {than} {j}"] * 3,
        f"{j} - {i} {than} {offset}",
        f"tf.range({offset}, {rows} + {offset}{kind})[:, None] {than} {j}",
        f"{i} + {p.indices(5, 1)} {than} {j}",
        f"{i} {than} {j}[::-1]",
        p.pick([f"2 * {i} {than} {j}", f"{i} {than} 2 * {j}", f"{i} + {j} {than} {rows}"]),
        *[f"({i} >= {j}) & ({i} - {j} < {width})", f"tf.abs({i} - {j}) <= {width}"] * 2,
        *[f"tf.equal({i} // {width}, {j} // {width})"] * 2,
        f"({i} + {offset}) // {width} {than} {j} // {width}",
        f"tf.equal(({i} - {j}) % {width}, 0)",
        f"({i} >= {j}) | ({j} < {width})",
        f"tf.not_equal({i}, {j})",
    ]
    return p.pick(forms)


def _band_of_ones(p, rows, columns, dtype):
    below, above = p.pick([(-1, 0)] * 4 + [(0, -1), (-1, 2), (3, 0), (5, 5), (0, 0), (-2, -1)])
    return f"tf.linalg.band_part(tf.ones([{rows}, {columns}], {dtype}), {below}, {above})"


def from_indices(p, rows, columns):
    """An expression for a boolean matrix that depends on no data, or only on an offset."""
    ones = f"tf.ones([{rows}, {columns}], tf.int32)"
    forms = [
        *[_compared_ranges(p, rows, columns)] * 8,
        _band_of_ones(p, rows, columns, "tf.bool"),
        f"tf.cast({_band_of_ones(p, rows, columns, 'tf.float32')}, tf.bool)",
        *[f"tf.cumsum({ones}, -2) >= tf.cumsum({ones}, -1)"] * 2,  # as Keras writes it
        f"tf.cumsum({ones}, -2, {p.chance(0.5)}, {p.chance(0.5)}) >= tf.cumsum({ones}, -1)",
        f"tf.sequence_mask(tf.range({rows}) + {p.pick([0, 1])}, {columns})",
        f"tf.constant(np.tri({int(rows)}, {int(columns)}, {p.pick([0, -1, 2])}, bool))",
    ]
    return f"({p.pick(forms)})"


def _padding(p, s):
    batch = [n if p.chance(0.7) else 1 for n in s[:-2]]
    lengths = f"tf.sequence_mask({p.indices(s[-1], *batch, 1)}, {s[-1]})"
    return p.pick(
        [lengths, f"({p.indices(4, *batch, 1, s[-1])} > 0)", f"({p.indices(4, *batch, s[-2], 1)} > 0)"]
    )


def _mask(p, s):
    """Its name, and an expression for it in zeros and ones."""
    if p.chance(0.15):
        ones = p.define(_band_of_ones(p, *s[-2:], "dtype"))
        return p.define(p.pick([f"{ones} > 0", f"tf.equal({ones}, 1)", f"tf.cast({ones}, tf.bool)"])), ones
    mask = from_indices(p, *s[-2:])
    if p.chance(0.25):
        mask = f"({mask} {p.pick(['&', '&', '|', '& ~', '^'])} {from_indices(p, *s[-2:])})"
    if p.chance(0.1):
        mask = f"~{mask}"
    if p.chance(0.25):
        mask = f"{mask} {p.pick('&&&|')} {_padding(p, s)}"
    mask = p.define(mask)
    return mask, f"tf.cast({mask}, dtype)"


def _scores(p, a, s):
    """The operand, at times so large or so negative that the masked entries outweigh the others."""
    if p.dtype.size == 2 or p.chance(0.65):
        return a
    some_rows = f"tf.cast({p.indices(4, s[-2], 1)} < 1, dtype)"
    size = p.pick([1e4, -MASKED, 1e10])
    return p.define(p.pick([f"{a} * {size}", f"{a} + {-size}", f"{a} + {some_rows} * {-size}", f"{a} * 32"]))


def _masked(p, scores, mask, ones, fills):
    number = p.pick(fill for fill in fills if p.dtype.size > 2 or fill not in (MASKED, -1e4))
    fill = f"tf.constant({'-np.inf' if number == -math.inf else number}, dtype)"
    forms = [
        *[f"tf.where({mask}, {scores}, {fill})"] * 3,
        f"tf.where(~{mask}, {fill}, {scores})",
        f"{scores} + tf.where({mask}, tf.zeros([], dtype), {fill})",
    ]
    if number == 0:
        forms = [*forms[2:4], f"{scores} * {ones}", f"{ones} * {scores}"]
    elif math.isfinite(number):
        forms += [f"{scores} + (1 - {ones}) * {number}"] * 2
        forms += [f"{scores} - {-number} * (1 - {ones})", f"{scores} * {ones} + (1 - {ones}) * {number}"]
    return p.define(p.pick(forms))


def _made_finite(p, name):
    """Rows that are masked whole may give infinities or NaN, which no later step should see."""
    if not math.isfinite(p.magnitude(name)):
        p.features.append("rows without a value")
        name = p.define(f"finite({name})")
    return p.add(scaled_down(p, name))


_FOR_EXPONENTIALS = [MASKED] * 4 + [-math.inf] * 3 + [-1e4, -1024.0, -10.0, 0.0]


def _attention(p, a, s):
    mask, ones = _mask(p, s)
    masked = _masked(p, _scores(p, a, s), mask, ones, _FOR_EXPONENTIALS)
    forms = [
        *[f"tf.nn.softmax({masked})"] * 5,
        f"tf.nn.softmax({masked}{p.pick([', -2', ' / 4', ' * -1'])})",
        f"tf.exp({masked} - tf.reduce_max({masked}, -1, True))",
    ]
    weights = p.define(p.pick(forms))
    if math.isfinite(p.magnitude(weights)) and p.chance(0.15):  # Keras masks the weights too
        weights = p.define(f"{weights} * {ones}")
    values = p.fresh(*p.pick([(), s[:-2]]), s[-1], p.pick([1, 2, 4, 8]))
    return _made_finite(p, p.define(product(p, weights, values)))


def _normalised_by_hand(p, a, s):
    bounded = f"tf.exp(tf.tanh({a}) * 4)"
    weights = _masked(p, bounded, *_mask(p, s), [0.0])
    shares = f"({weights} / (tf.reduce_sum({weights}, -1, True){p.pick(['', ' + 0.125'])}))"
    return _made_finite(p, p.define(product(p, shares, p.fresh(s[-1], p.pick([1, 4])))))


def _read_by(readers, fills):
    def step(p, a, s):
        masked = _masked(p, _scores(p, a, s), *_mask(p, s), fills)
        return _made_finite(p, p.define(p.pick(readers).format(masked, p.pick([-1, -1, -1, -2]))))

    return step


def _masked_product(p, a, s):
    masked = _masked(p, a, *_mask(p, s), [0.0] * 5 + [-10.0, MASKED])
    return scaled_down(p, p.define(applied(p, masked, p.pick([1, 4, p.size()]))))


_LOGARITHMS = ["tf.reduce_logsumexp({}, {})"] * 3 + ["tf.nn.log_softmax({}, {})[..., 0]"]
_EXTREMES = ["tf.reduce_max({}, {})"] * 4 + ["tf.reduce_min({}, {})", "tf.cast(tf.argmax({}, {}), dtype)"]
_SUMS = ["tf.reduce_sum({}, {})", "tf.reduce_mean({}, {})", "tf.reduce_sum(tf.sigmoid({}), {})"]
ATTENTION = {"masked attention": _attention}
MASKS = {
    **ATTENTION,
    "masked weights": _normalised_by_hand,
    "masked logsumexp": _read_by(_LOGARITHMS, _FOR_EXPONENTIALS),
    "masked extreme": _read_by(_EXTREMES, _FOR_EXPONENTIALS),
    "masked sum": _read_by(_SUMS, [0.0] * 4 + [-10.0, MASKED]),
    "masked product": _masked_product,
}
