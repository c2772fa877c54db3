"""Times contenders in turn, round after round, so that a noisy machine treats them alike."""

from __future__ import annotations

import math
import statistics
import timeit
from typing import Any, NamedTuple

ROUNDS = 21
_SECONDS_A_TURN = 0.02


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.3f} to {self.high:.3f})"


def race(statements: dict[str, str], names: dict[str, Any]) -> dict[str, list[float]]:
    """Seconds a call of each statement, in each round."""
    timers = {name: timeit.Timer(code, globals=names) for name, code in statements.items()}
    calls = {}
    for name, timer in timers.items():
        timer.timeit(2)
        calls[name] = max(1, int(_SECONDS_A_TURN / (timer.timeit(3) / 3)))
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            times[name].append(timer.timeit(calls[name]) / calls[name])
    return times


def ratio(ours: list[float], theirs: list[float]) -> Ratio:
    """The median of the rounds' ratios, with their quartiles."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4)
    return Ratio(median, low, high)


def two_digits(number: float) -> str:
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.{max(0, 1 - math.floor(math.log10(rounded)))}f}"


def microseconds(times: list[float]) -> str:
    return f"{statistics.median(times) * 1e6:,.1f}"


def print_table(headers: list[str], rows: list[list[str]]) -> None:
    """In Markdown, ready for the docs."""
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
