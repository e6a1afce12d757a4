"""Steps with sums that could be factored or multiplied out, some of them only at the price of accuracy."""

from generator.products import applied, chain, product, scaled, scaled_down, thin, total, turned


def _common_factor(p, a, s):
    """AB + AC or BA + CA, with up to four terms. Some only look as if they shared the factor."""
    is_left, other = p.chance(0.5), p.size()
    shape = (s[-1], other) if is_left else (other, s[-2])
    batch = p.pick([(), (), s[:-2], s[:-2] or (2,)])
    first = p.fresh(*batch, *shape)
    narrow = (shape[0], 1) if is_left else (1, shape[1])
    pairs = [(a, first)]
    for _ in range(p.pick([1, 1, 1, 2, 3])):
        new = p.fresh(*batch, *shape)
        sharing = [(a, new), (a, new), (a, p.near(first)), (a, p.fresh(*shape))]
        odd = [(a, first), (a, p.fresh(*narrow)), (p.fresh(*s), first), (f"tf.math.conj({a})", new)]
        odd += [(f"T({a})", new)] * (s[-1] == s[-2])
        pairs.append(p.pick(sharing if p.chance(0.75) else odd))
    terms = [p.add(product(p, *(pair if is_left else pair[::-1]))) for pair in pairs]
    if p.chance(0.15):
        terms.insert(p.pick(range(len(terms))), p.like(p.shape(terms[0])))
    return total(p, [scaled(p, term) for term in terms])


def _common_ends(p, a, s):
    """ABD + ACD, where a term may be scaled along its rows or columns."""
    inner = p.size()
    last = p.fresh(inner, p.size())
    terms = [p.add(chain(p, [a, p.fresh(s[-1], inner), last])) for _ in range(2)]
    rows, columns = p.shape(terms[0])[-2:]
    scale = p.pick(["", f" * {p.fresh(rows, 1)}", f" * {p.fresh(columns)}"])
    return total(p, [terms[0], f"({terms[1]}{scale})"])


def _overflowing_sum(p, a, s):
    """AB + AC is finite, and B + C is not."""
    shape = s[-1], p.size()
    small = p.fresh(*s, data="slight")
    terms = [product(p, small, p.fresh(*shape, data="huge")) for _ in range(p.pick([2, 2, 3]))]
    return scaled_down(p, p.define(total(p, terms)))


FACTORING = {
    "common factor": _common_factor,
    "common factor, then applied": lambda p, a, s: applied(p, p.add(_common_factor(p, a, s))),
    "common ends": _common_ends,
    "overflowing sum": _overflowing_sum,
}


def _low_rank(p, rows, columns):
    rank = p.pick([1, 2, 3, 4])
    if rank == 1 and p.chance(0.5):
        return f"({p.fresh(rows, 1)} * {p.fresh(columns)})"
    return product(p, p.fresh(rows, rank), p.fresh(rank, columns))


def _constant(p, rows, columns):
    shape = f"[{rows}, {columns}]"
    eye = f"tf.eye({rows}, {columns}, dtype=dtype)"
    return p.pick([eye, eye, eye, f"tf.ones({shape}, dtype)", f"tf.fill({shape}, tf.constant(3, dtype))"])


def _plus_low_rank(p, base, s):
    terms = [base, *(_low_rank(p, *s[-2:]) for _ in range(p.pick([1, 1, 1, 2])))]
    return applied(p, p.add(total(p, [scaled(p, term) for term in p.rng.permutation(terms)])))


def _minus_gram(p, a, s):
    """(A - HᵀH)x, where A may be nearly HᵀH."""
    gram = p.add(product(p, turned(p, a), a))
    other = p.near(gram) if p.chance(0.4) else p.fresh(s[-1], s[-1])
    return applied(p, p.add(f"{other} - {scaled(p, gram)}"))


def _projection(p, a, s):
    """(I - QQᵀ)x, where x may lie nearly in the span of Q."""
    basis = p.fresh(s[-1], p.pick([1, 2, 5]), data="orthonormal")
    rest = p.add(f"tf.eye({s[-1]}, dtype=dtype) - {product(p, basis, turned(p, basis))}")
    return product(p, rest, p.near(basis)) if p.chance(0.5) else applied(p, rest)


def _centring_matrix(p, a, s):
    centring = p.add(f"tf.eye({s[-2]}, dtype=dtype) - tf.ones([{s[-2]}, {s[-2]}], dtype) / {int(s[-2])}")
    return product(p, centring, p.pick([a, p.fresh(s[-2], thin(p), data="offset")]))


MULTIPLYING_OUT = {
    "low-rank update": _plus_low_rank,
    "constant plus low rank": lambda p, a, s: _plus_low_rank(p, _constant(p, *s[-2:]), s),
    "sum of matrices": lambda p, a, s: applied(p, p.add(total(p, [scaled(p, a), scaled(p, p.like(s))]))),
    "minus a Gram matrix": _minus_gram,
    "projection": _projection,
    "centring matrix": _centring_matrix,
}


def _exact_matrix(p, a, s):
    """One that took no rounding, though it may be a product or look cheap to apply."""
    *_, rows, columns = s
    forms = [
        *[a] * 3,
        f"T({p.fresh(columns, rows)})",
        f"{a} * {p.pick([2, -1, 0.5])}",
        f"{a} / 4",
        f"tf.linalg.band_part({a}, -1, 0)",
        f"tf.linalg.diag({p.fresh(columns)})",
        f"tf.eye({rows}, dtype=dtype) @ {a}",
        f"tf.one_hot({p.indices(3, rows)}, 3, dtype=dtype) @ {p.fresh(3, columns)}",
        f"tf.ones([{rows}, 1], dtype) {p.pick('*@')} {p.fresh(1, columns)}",
        _constant(p, rows, columns),
    ]
    return p.add(p.pick(forms))


def _near_difference(p, a, s):
    """(A - B)v, where B is nearly A. A third term, though rounded, is too small to excuse Av - Bv."""
    exact = _exact_matrix(p, a, s)
    near = p.near(exact)
    difference = p.pick([f"{exact} - {near}", f"{near} - {exact}", f"-{near} + {exact}"])
    if p.chance(0.3):
        difference += f" + {_low_rank(p, *p.shape(exact)[-2:])} * {p.closeness}"
    return applied(p, p.add(difference), data="real")


def _skew_part(p, a, s):
    nearly_symmetric = p.near(p.define(f"{(x := p.fresh(s[-1], s[-1]))} + T({x})"))
    return applied(p, p.add(f"{nearly_symmetric} - T({nearly_symmetric})"), data="real")


def _centred(p, a, s):
    """(X - mean)v, for a huge mean. It is of 2ᵏ whole numbers, and so has no error to hide behind."""
    count, axis = p.pick([8, 16, 32, 64]), p.pick([-2, -2, -1])
    x = p.fresh(*s[:-2], *((count, s[-1]) if axis == -2 else (s[-2], count)), data="offset")
    centres = [
        *[f"tf.reduce_mean({x}, {axis}, True)"] * 3,
        f"tf.reduce_sum({x}, {axis}, True) / {count}",
        f"{x}[..., :1, :]",
        p.fresh(*p.pick([(), p.shape(x)[-1:]]), data="offset"),
    ]
    return applied(p, p.add(f"{x} - {p.pick(centres)}"), data="real")


def _huge_difference(p, a, s):
    """(A - B)v is finite, and Av is not."""
    huge = p.fresh(*s, data="huge")
    if p.chance(0.3):
        huge = p.define(product(p, p.fresh(s[-2], 1, data="huge"), p.fresh(1, s[-1], data="slight")))
    difference = p.define(f"{p.near(huge)} - {huge}")
    factor = p.fresh(s[-1], thin(p), data="real" if huge in p.inputs else "offset")
    return scaled_down(p, p.define(product(p, difference, factor)))


CANCELLING = {
    "near difference": _near_difference,
    "near difference, twice": lambda p, a, s: product(p, d := p.add(f"{a} - {p.near(a)}"), turned(p, d)),
    "skew part": _skew_part,
    "huge mean": _centred,
    "huge difference": _huge_difference,
}
