"""Steps with products that have structure: zeros in known places, symmetry, or a part that repeats.

Each kind has look-alikes that lack the structure, such as a block matrix that is padded with ones.
"""

from generator import masks
from generator.products import applied, chain, product, thin, total, turned


def _band(p, a, s):
    def width(extent):
        return p.pick([0, 0, 1, 3, int(extent) // 2, int(extent), f"{p.indices(4, 1)}[0]"])

    below, above = width(s[-2]), width(s[-1])
    widths = p.pick([(-1, 0), (0, -1), (below, above), (p.pick([-1, -3]), above), (below, p.pick([-1, -3]))])
    band = "tf.linalg.band_part({{}}, {}, {})".format(*widths).format
    ones = f"tf.ones([{s[-2]}, {s[-1]}], dtype)"
    forms = [
        *[band(a)] * 5,
        f"T({band(f'T({a})')})",
        f"{a} - {band(a)}",
        f"{a} * {band(ones)}",
        f"{band(a)} + tf.eye({s[-2]}, {s[-1]}, dtype=dtype)",
        f"tf.linalg.band_part({band(a)}, {p.pick([-1, 2])}, {p.pick([-1, 2])})",
        f"tf.where({masks.from_indices(p, *s[-2:])}, {a}, tf.zeros([], dtype))",
        # What the band leaves out is never multiplied, not even by zero.
        band(f"tf.where({band(ones)} == 0, tf.constant(np.inf, dtype), {a})"),
    ]
    return p.add(p.pick(forms))


def _blocks(p, a, s):
    *batch, rows, columns = s
    heights, widths = (
        [n, *(p.pick([n, 1, 5, 8]) for _ in range(p.pick([1, 1, 2])))] for n in (rows, columns)
    )
    is_diagonal = p.chance(0.5)

    def block(i, j):
        shape = [*batch, heights[i], widths[j]]
        zeros = p.pick([f"tf.zeros({shape}, dtype)"] * 3 + [f"tf.zeros_like({p.fresh(*shape)})"])
        eye = f"tf.eye({heights[i]}, {widths[j]}, {batch}, dtype)"
        filled = p.pick([p.fresh(*shape)] * 4 + [eye, f"tf.ones({shape}, dtype)"])
        return a if i == j == 0 else filled if (i == j if is_diagonal else p.chance(0.5)) else zeros

    grid = [[block(i, j) for j in range(len(widths))] for i in range(len(heights))]
    grid, inner, outer = p.pick([(grid, -1, -2), (grid[::-1], -1, -2), (zip(*grid), -2, -1)])
    strips = [f"tf.concat([{', '.join(strip)}], {inner})" for strip in grid]
    return p.add(f"tf.concat([{', '.join(strips)}], {outer})")


def _padded(p, a, s):
    margins = [[0, 0]] * (len(s) - 2) + [[p.pick([0, 0, 3, 16]) for _ in "ab"] for _ in "ij"]
    padded = f"tf.pad({a}, {margins}, constant_values={p.pick([0, 0, 0, 1])})"
    if p.chance(0.4):
        padded += f" + tf.pad({p.fresh(*s)}, {[margin[::-1] for margin in margins]})"
    return p.add(padded)


def _stacked(p, a, s):
    """Its zeros fill a half, or every other row or column."""
    axis = p.pick([-3, -2, -1])
    pair = ", ".join(p.rng.permutation([a, f"tf.zeros_like({a})"]))
    shape = [*s[:-2], *p.pick([[-1, s[-1]], [s[-2], -1]])]
    return p.add(f"tf.reshape(tf.stack([{pair}], {axis}), {shape})")


def _diagonal(p, n):
    entries, eye = p.fresh(n), f"tf.eye({n}, dtype=dtype)"
    forms = [
        *[f"tf.linalg.diag({entries})"] * 3,
        f"tf.linalg.tensor_diag({entries})",
        f"tf.linalg.diag({entries}[1:], k={p.pick([1, -1])})",
        f"tf.linalg.diag({entries}, padding_value=1)",
        f"tf.linalg.diag({p.fresh(2, n)}, k=(0, 1))",
        f"tf.linalg.set_diag(tf.zeros([{n}, {n}], dtype), {entries})",
        f"tf.linalg.band_part({p.fresh(n, n)}, 0, 0)",
        f"{eye} * {entries}",
        f"{eye}[::-1]",
        eye,
    ]
    return p.add(p.pick(forms))


def _with_diagonals(p, a, s):
    left, right = p.pick([(1, 0), (0, 1), (1, 1)])
    factors = [_diagonal(p, s[-2])] if left else []
    return chain(p, [*factors, a, _diagonal(p, s[-1])] if right else [*factors, a])


def _kronecker(p, a, s):
    i, j, k, m = (p.pick([2, 3, 4, 4, 8]) for _ in range(4))
    x = f"{a}[..., :{i}, :{j}]"
    y = p.pick([p.fresh(k, m)] * 3 + [f"tf.eye({k}, {m}, dtype=dtype)"])
    forms = [
        *[f"{x}[..., :, None, :, None] * {y}[None, :, None, :]"] * 3,
        *(f"tf.einsum('...ij,km->...{order}', {x}, {y})" for order in ("ikjm", "kimj", "ikmj", "ijkm")),
    ]
    return p.add(f"tf.reshape({p.pick(forms)}, {[*s[:-2], i * k, j * m]})")


def _multiplied(make):
    """A step that multiplies what `make` gives, at times after an op that may fill its zeros."""

    def step(p, a, s):
        matrix = make(p, a, s)
        if p.chance(0.2):
            forms = [
                "T({})",
                "tf.tanh({})",
                "tf.cos({})",
                "{} + 1",
                "{} * 3",
                "{}[..., 1:, :]",
                "{}[..., ::-1]",
            ]
            matrix = p.add(p.pick(forms).format(matrix))
        if p.chance(0.15):
            return product(p, matrix, turned(p, p.pick([matrix, make(p, a, s)])))
        return applied(p, matrix, p.pick([thin(p), p.size(), p.size()]))

    return step


def _band_of_product(p, a, s):
    result = p.add(product(p, a, p.pick([turned(p, a), p.fresh(s[-1], p.size())])))
    band = _band(p, result, p.shape(result))
    return applied(p, band, p.size()) if p.chance(0.4) else band


ZEROS = {
    "banded operand": _multiplied(_band),
    "band of a product": _band_of_product,
    "block matrix": _multiplied(_blocks),
    "padded operand": _multiplied(_padded),
    "stacked with zeros": _multiplied(_stacked),
    "diagonal operand": _with_diagonals,
    "Kronecker product": _multiplied(_kronecker),
}


def _gram(p, a, s):
    twin = p.pick([a] * 6 + [f"{a}[::-1]", f"tf.stop_gradient({a})", f"({a} * {p.like(s)})"])
    return product(p, *p.pick([(a, turned(p, twin)), (turned(p, twin), a)]))


def _sandwich(p, a, s):
    """AᵀMA, which is symmetric only if M is."""
    square = p.fresh(s[-2], s[-2])
    middle = p.pick([None, None, square, f"({square} + {turned(p, square)})"]) or _diagonal(p, s[-2])
    weighted = f"tf.einsum('...ji,j,...jk->...ik', {a}, {p.fresh(s[-2])}, {a})"
    return weighted if p.chance(0.2) else chain(p, [turned(p, a), middle, a])


def _gram_by_einsum(p, a, s):
    patterns = ["bij,bkj->bik", "bij,bik->jk", "bij,ckj->bick", "bij,bkj->kbi", "bij,cij->bc", "bij,bjk->bik"]
    batch = a if len(s) == 3 else p.fresh(2, *s[-2:])
    return f"tf.einsum('{p.pick(patterns)}', {batch}, {p.pick([batch, f'tf.math.conj({batch})'])})"


def _shared_chain(p, a, s):
    """A chain holds another twice, or two hold it once. The second time it may be turned, or in part."""
    inner, last = p.size(), p.size()
    part = [a, p.fresh(s[-1], inner), p.fresh(inner, last)][: p.pick([2, 2, 3])]
    turn = p.pick(["T", "T", "tf.linalg.adjoint", None])
    back = [f"{turn}({x})" if turn else turned(p, x) for x in part[::-1]]
    if p.chance(0.5):
        return chain(p, p.pick([part + back, back + part, part + part]))
    p.add(chain(p, [p.fresh(p.size(), s[-2]), *part]))
    return chain(p, p.pick([part, back, [*back, p.fresh(s[-2], p.size())]]))


def _symmetrised(p, a, s):
    other = p.fresh(*s)
    return total(p, [product(p, a, turned(p, other)), product(p, other, turned(p, a))])


REPEATS = {
    "Gram matrix": _gram,
    "Gram matrix by einsum": _gram_by_einsum,
    "sandwich": _sandwich,
    "shared chain": _shared_chain,
    "product plus its transpose": _symmetrised,
}
