"""Draws a program: its back end, type, data, sizes, steps, options and the way in which it is called.

Each program takes its steps from a few families only. Steps that matter together then meet far more
often than if all programs drew from all of them.
"""

import math
from dataclasses import dataclass
from functools import partial

from generator import blocks, masks, selections, steps, structure, sums
from generator.builder import Builder, Size
from generator.program import Program

_COMPILED_SHARE = 0.42
_RARE_TYPES = ["float16", "bfloat16", "complex64", "complex128", "int32", "int64"]
_WITH_VECTORS = {"einsum with a vector": steps.CONTRACTIONS["einsum with a vector"]}
_PLAIN = [steps.ELEMENTWISE, steps.REDUCTIONS, steps.CONTRACTIONS, steps.LAYOUTS]
# Origins whose last bits depend on how they are cut into tiles.
_ROUNDED = ("scores", "scores", "scores", "kernel", "distances", "wave", "outer product")
_ALL = [
    *_PLAIN,
    steps.JUMPS,
    blocks.SELF_COMPARISONS,
    blocks.CONTROL_FLOW,
    blocks.GRADIENTS,
    blocks.PARTITIONS,
    blocks.STATE,
]


@dataclass
class Theme:
    weight: float
    families: list  # one that is listed twice is drawn twice as often
    data: list
    lengths: list
    extents: str = "small"
    gradient_share: float = 0.2
    rare_type_share: float = 0.05
    origins: tuple = ("scores", *steps.ORIGINS)
    rare_types: tuple = tuple(_RARE_TYPES)
    opening: dict | None = None  # the family of the first step, if it has one of its own
    memory_shares: tuple = (0.17, 0.6, 0.23)  # of default options, a threshold and a limit
    ending_share: float = 0.85
    has_tight_bounds: bool = False


THEMES = {
    "any op": Theme(25, [*_PLAIN, steps.LAYOUTS, steps.JUMPS], ["whole", "whole", "real"], [2, 3, 4, 6], rare_type_share=0.5),
    "algebra": Theme(8, [steps.CONTRACTIONS] * 3 + _PLAIN, ["whole", "real", "wide"], [2, 3, 4], rare_type_share=0.2),
    "same bits": Theme(22, [blocks.SELF_COMPARISONS] * 5 + [steps.ELEMENTWISE], ["real"] * 5 + ["whole"], [1, 1, 1, 2], origins=_ROUNDED),
    "control flow": Theme(10, [blocks.CONTROL_FLOW] * 3 + [blocks.SELF_COMPARISONS, blocks.PARTITIONS, steps.ELEMENTWISE, steps.REDUCTIONS], ["real", "real", "whole"], [1, 1, 2], gradient_share=0.6, origins=_ROUNDED),
    "range": Theme(11, [steps.RANGE] * 2 + _PLAIN[:3], ["wide"], [0, 1, 1, 2, 3], rare_type_share=0, origins=("distances", "kernel", *steps.ORIGINS)),
    "state": Theme(8, [blocks.STATE] * 4 + [blocks.CONTROL_FLOW, *_PLAIN[:3]], ["whole", "real"], [1, 2, 3]),
    "mixture": Theme(10, _ALL, ["whole", "real"], [2, 3, 4], rare_type_share=0.15),
    "long rows": Theme(4.5, [*_PLAIN[:3], steps.JUMPS, steps.JUMPS, blocks.SELF_COMPARISONS], ["whole", "real"], [1, 1, 2], "long"),
    "large squares": Theme(1, [_WITH_VECTORS], ["real"], [1], "square", 0, 0, ("wave", "outer product")),
}  # fmt: skip

_ALGEBRA = sums.FACTORING | sums.MULTIPLYING_OUT | sums.CANCELLING | structure.ZEROS | structure.REPEATS
_AFTER_ALGEBRA = [_ALGEBRA, _ALGEBRA, selections.SELECTIONS, steps.ELEMENTWISE, *_ALL]
_MATRICES = (*["matrix"] * 6, *["batch of matrices"] * 2, "scores", "wave")
_SCORES = ("scores", "scores", "scores", "heads", "heads", "batch of scores", "distances", "wave", "matrix")
_algebra = partial(
    Theme, families=_AFTER_ALGEBRA, data=["real"] * 4 + ["whole", "whole", "wide"], lengths=[0, 0, 0, 1, 1, 2],
    extents="moderate", gradient_share=0.3, rare_type_share=0.25, origins=_MATRICES, rare_types=(*_RARE_TYPES, "complex64", "complex64"),
    memory_shares=(0.62, 0.32, 0.06), ending_share=0.25, has_tight_bounds=True,
)  # fmt: skip
_masks = partial(
    _algebra, families=[masks.MASKS, selections.SELECTIONS, steps.ELEMENTWISE, *_ALL], data=["real"] * 4 + ["whole"], lengths=[0, 0, 0, 0, 1, 2],
    gradient_share=0.4, rare_type_share=0.08, origins=_SCORES, rare_types=("float16", "bfloat16"), memory_shares=(0.2, 0.72, 0.08),
)  # fmt: skip
ALGEBRA_THEMES = {
    "factoring": _algebra(16, opening=sums.FACTORING),
    "multiplying out": _algebra(14, opening=sums.MULTIPLYING_OUT),
    "cancelling": _algebra(16, opening=sums.CANCELLING, data=["real"], rare_type_share=0.12),
    "zeros": _algebra(20, opening=structure.ZEROS),
    "repeats": _algebra(13, opening=structure.REPEATS, rare_type_share=0.4),
    "selections": _algebra(13, opening=selections.SELECTIONS),
    "algebra and same bits": _algebra(4, opening=_ALGEBRA, families=[blocks.SELF_COMPARISONS], data=["real"], lengths=[1], rare_type_share=0),
    "algebra in blocks": _algebra(4, families=[_ALGEBRA, selections.SELECTIONS, blocks.CONTROL_FLOW, blocks.GRADIENTS], lengths=[2, 3]),
}  # fmt: skip
MASK_THEMES = {
    "attention": _masks(45, opening=masks.ATTENTION),
    "masks": _masks(47, opening=masks.MASKS),
    "masks in blocks": _masks(8, families=[masks.MASKS, masks.ATTENTION, blocks.CONTROL_FLOW, blocks.GRADIENTS, steps.ELEMENTWISE], lengths=[1, 2]),
}  # fmt: skip
_MOST_ELEMENTS = {"small": 30_000, "moderate": 30_000, "medium": 60_000, "long": 200_000, "square": 2_300_000}


def _extents(rng, kind):
    """Rows, columns and a third extent. They are often equal, so that a size cannot stand for an index."""
    if kind == "square":  # large enough for the forms that only long rows get
        side = int(rng.choice([1024, 1024, 1056]))
        return [2 * side, side, 2]
    if kind == "long":
        short, long = int(rng.choice([4, 9, 64, 67])), int(rng.choice([1024, 1031, 1100, 2048]))
        return [short, long, 3] if rng.random() < 0.75 else [long, short, 3]
    pool = [0, 1, 1, 2, 3, 4, 5, 6, 7] if rng.random() < 0.15 else [5, 7, 8, 11, 12, 13, 17, 20, 24, 37, 50]
    if kind == "moderate":  # large enough to be worth cutting into blocks
        pool = [8, 12, 16, 17, 24, 31, 32, 40, 48, 64]
    if kind == "medium":  # a matrix dwarfs the vectors that it is made from, as a limit needs
        pool = [61, 67, 80, 96, 101]
    rows, columns, third = rng.choice(pool, 3).tolist()
    columns = rows if rng.random() < 0.5 else columns
    return [rows, columns, int(rng.choice([rows, columns, third, 2, 3]))]


def _sizes(rng, extents, is_open):
    """If sizes are open, a second call has other rows, and other extents wherever they equal the rows."""
    if not is_open:
        return [Size([n], "") for n in extents]
    rows = extents[0]
    other = int(rng.choice([n for n in (rows + 1, rows + 3, rows // 2 + 2, extents[1]) if n != rows]))
    return [Size([n, other if n == rows else n], "rows") for n in extents]


def _options(p, theme, kind, inputs):
    options = {"jit_compile": p.is_compiled}
    if p.chance(0.1):
        options["device"] = "gpu"
    largest = p.largest * p.dtype.size
    if theme.extents == "square" or (kind == "threshold" and p.chance(0.15)):
        # A tile's rows then equal its columns.
        options["tensor_size_threshold"] = min(max(min(p.sizes[:2]), 2) ** 2 * p.dtype.size, largest)
    elif kind == "threshold":
        options["tensor_size_threshold"] = max(
            int(largest / p.pick([1.5, 2, 2, 3, 3, 5, 9, 20])), 4 * p.dtype.size
        )
    elif kind == "limit":
        # A limit that cannot be met takes seconds of search, so there is room for copies of the inputs.
        room = 2 * p.dtype.size * sum(max(x.size for x in found.arrays) for found in inputs.values())
        options["memory_limit"] = int(largest * p.pick([0.8, 1, 1.5, 2])) + room + 4000
    return options


def _sorted_with_nan(p, a, s):
    """NaN may only end a program, since what most ops make of it is unspecified."""
    marked = f"tf.where({p.fresh(*s, data='whole')} > 1, tf.constant(np.nan, dtype), {a})"
    order = p.pick(["ASCENDING", "DESCENDING"])
    part = p.add(f"tf.sort({a})[..., :1]")  # raises for an operand that cannot be sorted
    ends = f"tf.sort({marked}, direction='{order}')[..., {p.pick([':2', '-2:'])}]"
    p.lines[-1] = f"{part} = tf.cast(tf.math.is_nan({ends}), dtype)"
    return part


def _ending(p, a, s):
    """Large results are stored anyway, so most are reduced first."""
    if p.chance(0.2) and s:
        return steps.CONTRACTIONS["einsum with a vector"](p, a, s)
    # In a sum of a wide range, the small entries would go unchecked.
    combiner = "min" if p.data == "wide" and p.chance(0.5) else "sum"
    return f"tf.reduce_{combiner}({a}, {p.axis(s) if p.chance(0.8) else None})"


def _differentiated(p, a, s):
    """Puts the whole program under a tape."""
    names = [x for x, found in (p.inputs | p.state).items() if p.uses(x) and _is_differentiable(found)]
    sources = [x for x in names if p.chance(0.5)][:2] or names[:1]
    return blocks.differentiate(p, (0, 0), a, sources)[0]


def _is_differentiable(found):
    return not isinstance(found, int) and found.description != "indices"


def write_steps(p, theme):
    """Gives the tensors to return, and whether a tape outside is to differentiate them."""
    later_steps = [step for family in theme.families for step in _evenly(p, family)]
    last = None
    while last is None:
        origin = p.pick(theme.origins)
        last = p.attempt(origin, (steps.ORIGINS | steps.BATCHES)[origin], None)
    if theme.opening:
        p.steps = list(theme.opening.items())
        last = p.extend(last, 1)
    p.steps = later_steps
    for _ in range(p.pick(theme.lengths)):
        last = p.extend(last if p.chance(0.8) else p.pick(p.visible), 1)
    ends = [name for name in p.visible if name == last or p.uses(name) == 1]
    if p.is_compiled and p.dtype.is_floating and p.chance(0.02):
        return [p.attempt("sort with NaN", _sorted_with_nan, last) or last], False
    for i, end in enumerate(ends):
        if math.prod(p.shape(end)) > 2 * max(p.sizes) and p.chance(theme.ending_share):
            ends[i] = p.attempt("ending", _ending, end) or end
    if p.dtype.is_integer or not p.chance(theme.gradient_share):
        return ends, False
    if p.chance(0.3):
        return ends, True
    if p.attempt("tape inside", _differentiated, ends[-1]):
        return [*ends[: p.pick([-1, None])], *p.visible], False
    return ends, False


def is_compiled(rng):
    return bool(rng.random() < _COMPILED_SHARE)


def draw(rng, is_compiled, themes=THEMES):
    weights = [theme.weight * (is_compiled or theme.extents != "square") for theme in themes.values()]
    name = str(rng.choice(list(themes), p=[weight / sum(weights) for weight in weights]))
    theme = themes[name]
    is_rare = rng.random() < theme.rare_type_share
    dtype = str(rng.choice(theme.rare_types if is_rare else ["float32"] * 4 + ["float64"]))
    data = str(rng.choice(theme.data))
    if is_rare and ("int" in dtype or data == "wide"):
        data = "whole"
    memory = str(rng.choice(["default", "threshold", "limit"], p=theme.memory_shares))
    is_small = theme.extents in ("small", "moderate")
    scale = "medium" if is_small and memory == "limit" else theme.extents
    extents = _extents(rng, scale)
    is_open = is_small and min(extents) > 1 and rng.random() < (0.4 if name == "state" else 0.12)
    p = Builder(rng, dtype, data, _sizes(rng, extents, is_open), _MOST_ELEMENTS[scale], is_compiled)
    outputs, has_tape_outside = write_steps(p, theme)
    lines, inputs, state = p.finished(outputs)
    options = _options(p, theme, memory, inputs)
    calls = [0, 0] if state or "seeded draw" in p.features else [0]
    has_graph_outside = is_open and p.chance(0.4)
    if has_graph_outside and p.chance(0.7):
        options["max_unknown_dim"] = max(
            max(x.arrays[c].shape, default=0) for x in inputs.values() for c in (0, 1)
        )
    if is_open:  # under XLA, each shape costs a compilation
        calls = [*calls[1:], 1] if is_compiled and p.chance(0.6) else [0, 1, *calls[1:]]
    features = [name, *p.features, *["unknown sizes"] * is_open, *["tape outside"] * has_tape_outside]
    features = [feature for feature in dict.fromkeys(features) if feature != "ending"]
    return Program(
        dtype,
        lines,
        inputs,
        state,
        calls,
        options,
        features,
        has_tape_outside,
        has_graph_outside,
        theme.has_tight_bounds,
    )


def _evenly(p, family):
    """A few of a family's steps, as many for a small family as for a large one."""
    return [p.pick(family.items()) for _ in range(4)]
