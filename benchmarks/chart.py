"""An SVG of our rate beside the fastest peer's, in mid tones that show on light and dark pages."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from statistics import median

from benchmarks.job import TITLES
from benchmarks.report import Comparison, number
from benchmarks.systems import SYSTEMS

BLUE, GREY = "#2f81f7", "#768390"
WIDTH, BARS_FROM, LONGEST_BAR, ROW = 780, 240, 340, 36


def draw(rows: Sequence[Comparison]) -> str:
    title = "Messages a second: Messenger and the fastest peer, each pair to its own scale"
    shapes, y = [_text(0, 16, title)], 26
    for backend, group in groupby(rows, lambda row: row.backend):
        shapes.append(_text(0, y + 20, TITLES[backend], bold=True))
        y += 28
        for row in group:
            shapes += _pair(row, y)
            y += ROW
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y}"'
            ' role="img" font-family="system-ui, sans-serif" font-size="13">',
            f"<title>{title}</title>",
            *shapes,
            "</svg>\n",
        ]
    )


def _pair(row: Comparison, y: int) -> Iterator[str]:
    ours, theirs = median(row.rates("messenger")), median(row.rates(row.rival))
    yield _text(0, y + 18, row.label.replace("`", ""))
    for top, rate, colour, remark in (
        (y, ours, BLUE, f"Messenger, {row.ratio:.1f}x"),
        (y + 15, theirs, GREY, SYSTEMS[row.rival].title),
    ):
        length = round(LONGEST_BAR * rate / max(ours, theirs))
        yield f'<rect x="{BARS_FROM}" y="{top}" width="{length}" height="12" fill="{colour}"/>'
        yield _text(BARS_FROM + length + 6, top + 11, f"{number(rate)} {remark}", colour)


def _text(x: int, y: int, words: str, colour: str = GREY, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}" fill="{colour}"{weight}>{escape(words)}</text>'
