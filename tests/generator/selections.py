"""Steps that compute a tensor and then use only a part of it."""

from generator import steps
from generator.products import product

_ORDINARY = steps.ELEMENTWISE | steps.REDUCTIONS | steps.CONTRACTIONS | steps.LAYOUTS
_NAMES = """smooth binary bias range sum extreme centring statistic softmax softmax masked cumsum einsum
    transpose reshape broadcast tile concat concat stack pad pad reverse band"""
# What a selection could be moved through.
_CARRIERS = [(name, _ORDINARY[name]) for name in _NAMES.split()]
_RANGES = [
    ":",
    ":",
    ":",
    "2",
    "-1",
    "-1",
    "-1:",
    ":3",
    "3:7",
    "::2",
    "1::3",
    "::-1",
    "-2::-3",
    "5:1:-1",
    "-99:2",
]


def _computed(p, a):
    """One to three ops on the operand, with a product among them as a rule."""
    carriers = [p.pick(_CARRIERS) for _ in range(p.pick([0, 1, 1, 2]))]
    if not carriers or p.chance(0.8):
        multiply = "product", lambda p, a, s: product(p, a, p.fresh(*p.pick([(), s[:-2]]), s[-1], p.size()))
        carriers.insert(p.pick([0, 0, len(carriers)]), multiply)
    for carrier in carriers:
        a = p.attempt(*carrier, a) or a
    return a


def _sliced(p, a, s):
    ranges = [p.pick(_RANGES) if p.chance(0.97) else "4:4" for _ in s]
    if p.chance(0.15):
        ranges.insert(p.pick(range(len(s))), "None")
    return f"{a}[{', '.join(ranges if p.chance(0.8) else ['...', ranges[-1]])}]"


def _window(p, a, s):
    """Its start may be known only when the program runs."""
    begin = p.pick([[p.pick([0, 1]) for _ in s], p.indices(2, len(s))])
    return f"tf.slice({a}, {begin}, {[p.pick([-1, 1, min(3, n - 1)]) for n in s]})"


def _gathered(p, a, s):
    axis = p.pick(range(len(s)))
    batch = p.pick([0, 0, axis])
    indices = p.indices(s[axis], *s[:batch], *p.pick([[], [1], [3], [2, 2], [p.size()]]))
    return f"tf.gather({a}, {indices}, axis={axis}, batch_dims={batch})"


def _at_computed_position(p, a, s):
    axis, start = p.pick(range(len(s))), p.indices(2)
    if p.chance(0.3):
        begin = ", ".join(start if other == axis else "0" for other in range(len(s)))
        return f"tf.slice({a}, [{begin}], {[1 if other == axis else -1 for other in range(len(s))]})"
    index = p.pick([start, f"{start} - 1"])
    return p.pick([f"{a}[{':, ' * axis}{index}]", f"{a}[..., {index}{', :' * (len(s) - 1 - axis)}]"])


def _of_flattened_layer(p, a, s):
    layer = p.add(f"tf.tensordot({a}, {p.fresh(s[-1], p.size())}, 1)")
    return _sliced(p, layer, p.shape(layer))


def _of_computed(*selections):
    def step(p, a, _):
        a = _computed(p, a)
        if not p.shape(a):
            raise ValueError("a scalar has no parts")
        parts = [p.add(select(p, a, p.shape(a))) for select in selections]
        return parts[-1]

    return step


SELECTIONS = {
    "slice of a result": _of_computed(_sliced),
    "two parts of a result": _of_computed(_sliced, lambda p, *a: p.pick([_sliced, _gathered])(p, *a)),
    "one entry": _of_computed(lambda p, a, s: f"{a}[{', '.join(str(p.axis(range(n))) for n in s)}]"),
    "last position": _of_computed(lambda p, a, s: f"{a}[..., {p.pick(['-1', '-1:'])}, :]"),
    "window of a result": _of_computed(_window),
    "computed position": _of_computed(_at_computed_position),
    "part of a flattened layer": _of_computed(_of_flattened_layer),
    "gather from a result": _of_computed(_gathered),
    "entries of a result": _of_computed(
        lambda p, a, s: p.pick(
            [f"tf.gather_nd({a}, {p.indices(min(s[:2]), 3, 2)})", f"tf.linalg.diag_part({a})"]
        )
    ),
}
