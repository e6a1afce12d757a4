"""Steps that hold other steps, or have effects: branches, loops, tapes, partitions, variables and draws."""

from generator.steps import MEETINGS, PARTS

_DEEPEST = 2


def _inside(p, a):
    """Applies a few steps as the body of a block."""
    if p.depth >= _DEEPEST:
        raise ValueError("nested too deeply")
    p.depth += 1
    result = p.extend(a, p.pick([1, 1, 1, 2]))
    if p.shape(result) and p.chance(0.6):
        result = p.add(f"tf.reduce_{p.pick(['max', 'min', 'sum'])}({result}, {p.axes(p.shape(result))})")
    p.depth -= 1
    return result


def _cond(p, a, s):
    mark = p.mark()
    result = _inside(p, a)
    shape, body = p.shape(result), p.cut(mark)
    branch, name = p.name("branch"), p.name("t")
    other = f"lambda: {p.fresh(*shape)}" + p.pick(["", f" * tf.reduce_sum({a})"])
    # The branch with the steps is mostly taken, and is as often the second as the first.
    flag, bound = p.indices(4, 1), p.pick([3, 4])
    choice = p.pick([f"{flag}[0] < {bound}, {branch}, {other}", f"{flag}[0] >= {bound}, {other}, {branch}"])
    return p.write([f"def {branch}():", *body, f"    return {result}", f"{name} = tf.cond({choice})"], name)


def _loop(p, a, s):
    """Sums a body's results. The body reads the operand as it is, or changed by the previous trip."""
    scale = p.add("tf.ones([], dtype)")
    mark = p.mark()
    result = _inside(p, p.pick([a, None]) or p.add(f"{a} * {scale}"))
    shape, lines = p.shape(result), p.cut(mark)
    p.visible.remove(scale)
    body, name, trips = p.name("body"), p.name("t"), p.pick([1, 2, 2, 3])
    following = p.pick([f"{scale} + 1", f"tf.tanh(tf.reduce_mean({result}))"])
    # Trips that overlap race for a variable that Python writes, and for a seeded op's next draw.
    serial = ", parallel_iterations=1" * any("py_function" in line or "seed=" in line for line in lines)
    start = f"(0, {scale}, {p.fresh(*shape)})"
    loop = f"tf.while_loop(lambda i, *_: i < {trips}, {body}, {start}, maximum_iterations={trips}{serial})"
    ending = f"    return i + 1, {following}, total + {result}"
    return p.write([f"def {body}(i, {scale}, total):", *lines, ending, f"{name} = {loop}[2]"], name)


def differentiate(p, mark, loss, sources):
    """Puts the lines since the mark under a tape, and gives the names of the gradients."""
    if p.dtype.is_integer:
        raise TypeError("integers have no gradient")
    if p.chance(0.5):
        loss = p.add(f"{loss} * {p.like(p.shape(loss))}")
    tape, names = p.name("tape"), [p.name("t") for _ in sources]
    found = f"{tape}.gradient({loss}, [{', '.join(sources)}], unconnected_gradients='zero')"
    lines = [f"with tf.GradientTape() as {tape}:", f"    {tape}.watch([{', '.join(sources)}])", *p.cut(mark)]
    p.write([*lines, f"[{', '.join(names)}] = map(tf.convert_to_tensor, {found})"], names[0])
    p.visible += names[1:]
    return names


def _gradient(p, a, s):
    mark = p.mark()
    return differentiate(p, mark, _inside(p, a), [a])[0]


def _one(p, a):
    """A one that cannot be had before `a`, nor inside XLA."""
    return f"tf.cast(through_strings(tf.cast(tf.math.is_finite(tf.reduce_max({a})), tf.int32)), dtype)"


def _strings(p, a, s):
    if p.chance(0.3):
        return f"tf.cast(through_strings(tf.cast(tf.reduce_sum({a}, -1, True) > 0, tf.int32)), dtype) + {a}"
    return f"{a} * {_one(p, p.pick([a, *p.visible]))}"


def _stored(p, a, s):
    return f"tf.convert_to_tensor({p.variable(*s)}.assign({a}))"


# Ways for a part to travel, with its bits unchanged, before it meets the value that it came from.
_ROUTES = {
    "string op": lambda p, b, s: f"{b} * {_one(p, b)}",
    "cond": lambda p, b, s: f"tf.cond({p.indices(2, 1)}[0] < 2, lambda: {b}, lambda: -{b})",
    "while_loop": lambda p, b, s: (
        f"tf.while_loop(lambda i, u: i < 2, lambda i, u: (i + 1, -u), (0, {b}), maximum_iterations=2)[1]"
    ),
    "variable": _stored,
    "stop_gradient": lambda p, b, s: f"tf.stop_gradient({b})",
}


def _against_itself(p, a, s):
    tries = (p.attempt(*p.pick(PARTS.items()), a) for _ in range(4))
    part = next(filter(None, tries), None)
    if part is None:
        raise ValueError("no part suits this shape")
    if p.chance(0.25):
        part = p.attempt(*p.pick(_ROUTES.items()), part) or part
    feature, meeting = p.pick(MEETINGS.items())
    p.features.append(feature)
    return meeting(p, a, part)


def _update(p, a, s):
    """A variable is read, written with something of the operand, and read again."""
    kept = s[-1:] if s and not s[-1].is_open else ()
    variable = p.variable(*kept)
    used = p.add(f"{a} {p.pick('+*')} {variable}")
    summary = f"tf.reduce_{p.pick(['sum', 'max'])}({used}, {list(range(len(s) - len(kept)))})"
    name = p.name("t")
    write = f"{variable}.{p.pick(['assign', 'assign_add', 'assign_sub'])}({summary})"
    return p.write([write, f"{name} = {p.pick([a, used])} - {variable}"], name)


def _python_write(p, a, s):
    """TensorFlow cannot see that the function writes the variable, so only a control edge orders the read."""
    variable, name = p.variable(), p.name("t")
    after = p.pick(["", f"tf.stop_gradient(tf.reduce_sum({a}))"])
    write = f"tf.py_function(lambda *_: {variable}.assign_add(1), [{after}], dtype)"
    p.write([f"with tf.control_dependencies([{write}]):", f"    {name} = {variable}.read_value()"], name)
    return f"{a} {p.pick('+*')} {name}"


def _noisy(p, a, draw):
    """Draws are in float32 whatever the program's type, so that the reference gets the same numbers."""
    return p.pick([f"{a} * tf.cast({draw} > 0.25, dtype)", f"{a} + tf.cast({draw}, dtype)"])


def _draw_shape(p, a):
    return p.pick([f"tf.shape({a})", f"tf.shape({a})[-1:]", "[]"])


def _seeded_draw(p, a, s):
    if p.is_compiled:
        raise ValueError("XLA ignores an op's seed")
    # Eager ops with one seed share a stream, where those of a graph do not.
    seed = p.name("")
    return _noisy(p, a, f"tf.random.{p.pick(['uniform', 'normal'])}({_draw_shape(p, a)}, seed={seed})")


def _stateless_draw(p, a, s):
    return _noisy(p, a, f"tf.random.stateless_uniform({_draw_shape(p, a)}, {p.indices(99, 2)}, alg='philox')")


SELF_COMPARISONS = {"compared with itself": _against_itself}
CONTROL_FLOW = {"cond": _cond, "while_loop": _loop}
GRADIENTS = {"tape inside": _gradient}
PARTITIONS = {"string op": _strings}
STATE = {
    "variable": _update,
    "py_function write": _python_write,
    "seeded draw": _seeded_draw,
    "stateless draw": _stateless_draw,
    "generator draw": lambda p, a, s: _noisy(p, a, f"{p.generator()}.uniform({_draw_shape(p, a)})"),
}
