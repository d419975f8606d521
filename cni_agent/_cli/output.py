"""Printing for people."""

from collections.abc import Sequence

import click


def echo(text: str = "", *, err: bool = False) -> None:
    """Print a line, also one that names a file whose name is not UTF-8."""
    click.echo(text.encode(errors="backslashreplace").decode(), err=err)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
