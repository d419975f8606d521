"""Rows of figures, and their targets."""

import math
import os
import platform
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

OURS = "cni-agent"
OURS_IPTABLES = "cni-agent, iptables"
UPSTREAM = {"iptables": "upstream, iptables", "nftables": "upstream, nftables"}
BASELINE = "baseline"
COLUMNS = (OURS, OURS_IPTABLES, *UPSTREAM.values(), BASELINE)


@dataclass(frozen=True)
class Row:
    """A target binds our figure. In a row without one, such as upstream's time over ours, it binds every figure."""

    name: str
    unit: str
    values: dict
    at_most: float | None = None
    at_least: float | None = None
    samples: int | None = None
    chart: str | None = None
    """The title of its panel in the chart, where less must be better."""

    @property
    def is_met(self):
        """None without a target."""
        judged = [self.values[OURS]] if OURS in self.values else self.values.values()
        if self.at_most is not None:
            return max(judged) <= self.at_most
        return None if self.at_least is None else min(judged) >= self.at_least


@dataclass
class Results:
    is_judged: bool
    suites: dict = field(default_factory=dict)
    skipped: list = field(default_factory=list)
    broken: list = field(default_factory=list)
    machine: str = field(default_factory=lambda: _describe_machine())
    upstream: str | None = None

    def add(self, suite, row):
        self.suites.setdefault(suite, []).append(row if self.is_judged else replace(row, at_most=None, at_least=None))

    @property
    def rows(self):
        return [row for rows in self.suites.values() for row in rows]

    @property
    def missed(self):
        return [f"{suite}: {row.name}" for suite, rows in self.suites.items() for row in rows if row.is_met is False]


def each(function, by_column):
    return {column: function(value) for column, value in by_column.items()}


def p99(samples):
    """By nearest rank, so it is always a sample that was seen."""
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def figure(value, unit=""):
    """Three significant digits, or the whole number if it has more."""
    digits = 0 if isinstance(value, int) or not value else max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{min(digits, 4)}f}{'' if unit in ('', 'x', '%') else ' '}{unit}"


def _describe_machine():
    model = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"Linux {platform.release()}, Python {platform.python_version()}, "
        f"load average {os.getloadavg()[0]:.1f} at the start"
    )
