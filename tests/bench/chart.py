"""One SVG of the rows that have upstream beside them. It has its own background, so it suits any page."""

from html import escape

from tests.bench.results import COLUMNS, OURS, OURS_IPTABLES, UPSTREAM, figure

_COLOURS = {OURS: "#0969da", OURS_IPTABLES: "#8cc2fa", UPSTREAM["iptables"]: "#57606a", UPSTREAM["nftables"]: "#afb8c1"}
_INK, _BETTER, _WORSE = "#1f2328", "#1a7f37", "#cf222e"
_MARGIN, _HEAD, _FOOT = 24, 92, 26
_PANEL_WIDTH, _PANEL_HEIGHT, _BAR_LENGTH, _BAR_PITCH = 440, 100, 320, 16


def draw(results):
    """None if there is nothing to compare."""
    rows = [row for row in results.rows if row.chart and _best_of_upstream(row) is not None]
    if not rows:
        return None
    width, height = 2 * _PANEL_WIDTH + _MARGIN, _HEAD + (len(rows) + 1) // 2 * _PANEL_HEIGHT + _FOOT
    shapes = [
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8" fill="#ffffff" stroke="#d0d7de"/>',
        _text(_MARGIN, 30, "cni-agent and Istio's install-cni: shorter is better", size=17, weight="bold"),
        _text(
            _MARGIN,
            48,
            "Each panel has its own linear scale. Ratios set our nftables figure against upstream's better one.",
        ),
        _text(_MARGIN, height - 14, results.machine, size=11),
    ]
    for number, (column, colour) in enumerate(_COLOURS.items()):
        x = _MARGIN + number * 170
        shapes += [_bar(x, 59, 12, colour), _text(x + 18, 70, f"{OURS}, nftables" if column == OURS else column)]
    for number, row in enumerate(rows):
        shapes += _panel(row, _MARGIN + number % 2 * _PANEL_WIDTH, _HEAD + number // 2 * _PANEL_HEIGHT + 14)
    frame = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _best_of_upstream(row):
    return min((row.values[column] for column in UPSTREAM.values() if column in row.values), default=None)


def _panel(row, x, y):
    verdict, colour = _verdict(row.values[OURS], _best_of_upstream(row))
    yield _text(x, y, row.chart, size=13, weight="bold")
    yield _text(x + _PANEL_WIDTH - 40, y, verdict, size=13, weight="bold", colour=colour, anchor="end")
    for number, column in enumerate(column for column in COLUMNS if column in row.values and column in _COLOURS):
        value, top = row.values[column], y + 8 + number * _BAR_PITCH
        length = max(1, _BAR_LENGTH * value / (max(row.values.values()) or 1))
        yield _bar(x, top, length, _COLOURS[column])
        yield _text(x + length + 6, top + 11, figure(value, row.unit))


def _verdict(ours, theirs):
    if ours == theirs:
        return "the same", _INK
    word, colour = ("better", _BETTER) if ours < theirs else ("worse", _WORSE)
    less, more = sorted((ours, theirs))
    return (f"{figure(more / less, 'x')} {word}" if less else word), colour


def _bar(x, y, length, colour):
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="12" fill="{colour}"/>'


def _text(x, y, words, *, size=12, weight="normal", colour=_INK, anchor="start"):
    style = f'font-size="{size}" font-weight="{weight}" fill="{colour}" text-anchor="{anchor}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words, quote=False)}</text>'
