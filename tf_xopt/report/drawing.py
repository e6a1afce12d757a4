"""A report's picture as SVG."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from tf_xopt.report import names
from tf_xopt.report.picture import Box, Picture
from tf_xopt.sizes import format_size

_BEFORE, _AFTER, _LIMIT = "#c25400", "#1565c0", "#1c2430"
_BOX, _PITCH = (334, 54), (350, 72)
_LETTERS = 44  # in a line of a box


def chart(picture: Picture, limit: int) -> str:
    """On a logarithmic scale, since the two curves can be a thousand times apart."""
    peaks = [size for size in (max(picture.before), max(picture.after), limit) if size] or [1000]
    high, low = math.ceil(math.log10(max(peaks)) + 0.05), max(math.floor(math.log10(min(peaks))) - 2, 0)
    left, width, height = 64, 640, 220

    def y(size: float) -> float:
        return round(12 + height * (high - max(math.log10(max(size, 1)), low)) / (high - low), 1)

    def level(size: float, style: str) -> str:
        return f'<path d="M{left} {y(size)}h{width}" style="{style}"/>'

    parts = []
    for power in range(low, high + 1):
        label = (
            f'<text x="{left - 6}" y="{y(10**power) + 4}" text-anchor="end">{format_size(10**power)}</text>'
        )
        parts += [level(10**power, "stroke:#e6e9ee"), label]
    curves = [("stock", picture.before, _BEFORE), ("rewritten", picture.after, _AFTER)]
    for _, live, colour in curves:
        steps = "".join(f"V{y(size)}h{width / len(live):.2f}" for size in live)
        parts.append(f'<path d="M{left} {y(0)}{steps}" style="stroke:{colour};stroke-width:2"/>')
    labels = [(max(live), name, colour) for name, live, colour in curves]
    if limit:
        parts.append(level(limit, f"stroke:{_LIMIT};stroke-dasharray:6 4"))
        labels.append((limit, "limit", _LIMIT))
    at = -math.inf
    for size, name, colour in sorted(labels, reverse=True):
        at = max(y(size) + 4, at + 14)
        parts.append(
            f'<text x="{left + width + 8}" y="{at}" style="fill:{colour}">{name} {format_size(size)}</text>'
        )
    parts.append(f'<text x="{left}" y="{height + 32}">first op</text>')
    parts.append(f'<text x="{left + width}" y="{height + 32}" text-anchor="end">last op</text>')
    frame = f'viewBox="0 0 850 {height + 56}" style="max-width:850px"'
    return f'<svg {frame} role=img aria-label="Live memory">{"".join(parts)}</svg>'


def graph(boxes: Sequence[Box]) -> str:
    """Each box goes in the row above the first box that reads it, near its sources."""
    rows: list[int] = []
    for box in boxes:
        rows.append(max((rows[i] + 1 for i in box.sources), default=0))
    for index in reversed(range(len(boxes))):
        rows[index] = min(
            (rows[i] - 1 for i, box in enumerate(boxes) if index in box.sources), default=rows[index]
        )
    members = defaultdict(list)
    for index, row in enumerate(rows):
        members[row].append(index)
    widest = max(map(len, members.values()), default=1)
    corners: dict[int, tuple[float, float]] = {}
    for row, indices in sorted(members.items()):
        indices.sort(
            key=lambda i: sum(corners[s][0] for s in boxes[i].sources) / max(len(boxes[i].sources), 1)
        )
        corners.update((i, (8 + column * _PITCH[0], 8 + row * _PITCH[1])) for column, i in enumerate(indices))
    edges, shapes = [], []
    for index, box in enumerate(boxes):
        x, y = corners[index]
        for x0, y0 in (corners[source] for source in box.sources):
            edges.append(f'<path d="M{x0 + _BOX[0] / 2} {y0 + _BOX[1]}L{x + _BOX[0] / 2} {y}"/>')
        lines = (
            names.head(box.title, _LETTERS),
            names.short(box.name, _LETTERS),
            names.head(box.detail, _LETTERS),
        )
        texts = "".join(
            f'<text x="{x + 7}" y="{y + 16 + 15 * n}" font-weight="{400 if n else 600}">{escape(line)}</text>'
            for n, line in enumerate(lines)
        )
        shapes.append(
            f'<g class="{"loop" if box.is_loop else "op"}"><title>{escape(box.name)}</title>'
            f'<rect x="{x}" y="{y}" width="{_BOX[0]}" height="{_BOX[1]}" rx="5"/>{texts}</g>'
        )
    size = f'width="{widest * _PITCH[0]}" height="{(max(rows, default=0) + 1) * _PITCH[1]}"'
    return f'<svg {size} role=img aria-label="Graph">{"".join([*edges, *shapes])}</svg>'
