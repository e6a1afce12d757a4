"""The many spellings of a matrix product and of a sum, for the steps of the algebra programs."""

import math

_PRODUCTS = [
    *["({0} @ {1})"] * 6,
    "tf.matmul(T({0}), {1}, transpose_a=True)",
    "tf.matmul({0}, T({1}), transpose_b=True)",
    "tf.matmul({0}, tf.linalg.adjoint({1}), adjoint_b=True)",
    "T(T({1}) @ T({0}))",
    "tf.einsum('...ij,...jk->...ik', {0}, {1})",
    "tf.einsum('...jk,...ji->...ik', {1}, T({0}))",
]


def product(p, x, y):
    return p.pick(_PRODUCTS).format(x, y)


def chain(p, factors):
    """Their product, with brackets anywhere."""
    if len(factors) == 1:
        return factors[0]
    cut = p.pick(range(1, len(factors)))
    return product(p, chain(p, factors[:cut]), chain(p, factors[cut:]))


def turned(p, x):
    """The transpose, which for complex numbers may be conjugated."""
    return f"{p.pick(['T', 'T', 'tf.linalg.adjoint'])}({x})"


def thin(p):
    return p.pick([1, 1, 2, 3])


def scaled(p, x):
    forms = ["-{}", "2 * {}", "{} / 4", "0.375 * {}", f"{{}} * {p.fresh()}"]
    return f"({p.pick(forms).format(x)})" if p.chance(0.3) else x


def total(p, terms):
    """The terms, added and subtracted."""
    if p.chance(0.2):
        return f"tf.add_n([{', '.join(p.pick(['', '', '-']) + term for term in terms)}])"
    return "(" + terms[0] + "".join(f" {p.pick('+-')} {term}" for term in terms[1:]) + ")"


def applied(p, matrix, width=None, data=None):
    """The named matrix, multiplied by something on either side or on both. That is thin by default."""
    *batch, rows, columns = p.shape(matrix)
    batch, width = batch if p.chance(0.5) else [], width or thin(p)
    left, right = p.fresh(*batch, width, rows, data=data), p.fresh(*batch, columns, width, data=data)
    vector = p.fresh(columns, data=data)
    forms = [
        *[product(p, matrix, right)] * 4,
        *[product(p, left, matrix)] * 2,
        chain(p, [left, matrix, right]),
        chain(p, [turned(p, matrix), matrix, right]),
        f"tf.tensordot({matrix}, {right}, [[-1], [{len(batch)}]])",
    ]
    if width == 1:
        forms += [f"tf.linalg.matvec({matrix}, {vector})", f"tf.reduce_sum({matrix} * {vector}, -1)"]
    return p.pick(forms)


def scaled_down(p, name):
    """The named tensor, times a power of two that brings it near one if it is large."""
    magnitude = p.magnitude(name)
    if not math.isfinite(magnitude):
        raise ValueError("not finite")
    return (
        f"{name} * {2.0 ** (2 - math.ceil(math.log2(magnitude)))}"
        if magnitude > 500
        else f"tf.identity({name})"
    )
