"""The results as text, Markdown or JSON."""

import dataclasses
import json

from tests.bench.results import COLUMNS, figure

_VERDICTS = {True: "met", False: "MISSED", None: ""}


def text(results, *, markdown):
    parts = [f"Hardware: {results.machine}."]
    if results.upstream:
        parts.append(f"Upstream: {results.upstream}.")
    for suite, rows in results.suites.items():
        cells = _cells(rows)
        parts += [f"### {suite}", _markdown(cells)] if markdown else [_aligned([[suite, *cells[0][1:]], *cells[1:]])]
    notes = [f"Skipped {what}" for what in results.skipped]
    notes += [f"BROKE OFF {suite}: see the error above" for suite in results.broken]
    notes += [f"MISSED {what}" for what in results.missed]
    if notes:
        parts.append("\n".join(f"- {note}" for note in notes))
    verdicts = [row.is_met for row in results.rows if row.is_met is not None]
    parts.append(f"{sum(verdicts)} of {len(verdicts)} targets met." if results.is_judged else "No target was judged.")
    return "\n\n".join(parts)


def as_json(results):
    suites = {
        suite: [{**dataclasses.asdict(row), "met": row.is_met} for row in rows]
        for suite, rows in results.suites.items()
    }
    return json.dumps({**dataclasses.asdict(results), "suites": suites}, indent=2) + "\n"


def _cells(rows):
    columns = [column for column in COLUMNS if any(column in row.values for row in rows)]
    table = [["Measure", *columns, "Samples", "Target", "Result"]]
    for row in rows:
        values = [figure(row.values[column], row.unit) if column in row.values else "" for column in columns]
        table.append([row.name, *values, str(row.samples or ""), _target(row), _VERDICTS[row.is_met]])
    return table


def _target(row):
    if row.at_most is not None:
        return f"<= {figure(row.at_most, row.unit)}"
    return "" if row.at_least is None else f">= {figure(row.at_least, row.unit)}"


def _markdown(cells):
    rule = ["---", *["--:"] * (len(cells[0]) - 2), "---"]
    return "\n".join(f"| {' | '.join(line)} |" for line in [cells[0], rule, *cells[1:]])


def _aligned(cells):
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )
