"""How figures are written in the manual."""


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def megabytes(size):
    return f"{size / 1e6:.0f}" if size >= 9.5e6 else f"{size / 1e6:.1f}"


def milliseconds(seconds):
    return f"{float(f'{1e3 * seconds:.3g}'):,g} ms"


def times(ratio):
    return f"{ratio:.2g}×" if ratio < 0.1 else f"{ratio:,.{0 if ratio >= 10 else 2}f}×"


def machines(records):
    return "; and on ".join(dict.fromkeys(record["machine"] for record in records))
