"""How sure a timing is: intervals, when to stop taking rounds, and whether two commits differ."""

import math
import statistics
from dataclasses import dataclass

NARROW = 1.06
"""An interval is narrow once its high end is within this factor of its low end."""

FEWEST_ROUNDS, ROUNDS_FOR_AN_INTERVAL = 3, 5
PATIENCE = 4
"""An undecided row may take this many times as long."""

FEWEST_PAIRS, MOST_PAIRS = 3, 8
SMALLEST_CHANGE = 1.05
NOT_TO_BE_MISSED = 1.15

# Student's t at 99%, by the number of values. A row is looked at after each pair of processes, and at this
# level the six looks together flag an unchanged row less than one time in twenty.
_STUDENT = {3: 9.925, 4: 5.841, 5: 4.604, 6: 4.032, 7: 3.707, 8: 3.499}


def interval(values):
    """Return the median and its 90% interval, which for fewer than five values is their range.

    The ends are two of the values, chosen by the sign test, so a few disturbed rounds do not widen it.
    """
    ordered, count = sorted(values), len(values)
    left_out, ways = 0, 1 + count
    while ways / 2**count <= 0.05:
        left_out += 1
        ways += math.comb(count, left_out + 1)
    figures = {"median": statistics.median(ordered), "low": ordered[left_out], "high": ordered[-1 - left_out]}
    return {key: float(f"{value:.4g}") for key, value in figures.items()}


def judge(figures, at_least=-math.inf, at_most=math.inf):
    """Return "met" or "missed" if a whole `interval` is on one side of the bound, or else "undecided"."""
    if figures["low"] >= at_least and figures["high"] <= at_most:
        return "met"
    return "missed" if figures["high"] < at_least or figures["low"] > at_most else "undecided"


def enough_rounds(rounds, share_of_time, intervals, undecided):
    """Tell whether to stop, after ``rounds`` that took this share of the row's time."""
    if undecided:
        return rounds >= ROUNDS_FOR_AN_INTERVAL and share_of_time >= PATIENCE
    narrow = all(figures["high"] <= NARROW * figures["low"] for figures in intervals)
    return (narrow and rounds >= ROUNDS_FOR_AN_INTERVAL) or (rounds >= FEWEST_ROUNDS and share_of_time >= 1)


@dataclass(frozen=True)
class Change:
    """A row's speed on the working tree against the base."""

    speed_up: float
    verdict: str
    """It is "improved", "worsened", "unchanged", or "noisy" while more pairs might show a change."""


def change(pairs):
    """Return the `Change` in each pair of processes' rounds, which are ``(base's cost, tree's cost)``.

    Two processes that run the same code differ by more than their rounds suggest, through the layout of their
    memory. So a pair of processes counts as one observation, however many rounds it took.
    """
    logs = [statistics.median(math.log(base / tree) for base, tree in rounds) for rounds in pairs]
    mean, verdict = statistics.fmean(logs), "noisy"
    if len(logs) >= FEWEST_PAIRS:
        error = statistics.stdev(logs) / math.sqrt(len(logs))
        if abs(mean) > max(_STUDENT[len(logs)] * error, math.log(SMALLEST_CHANGE)):
            verdict = "improved" if mean > 0 else "worsened"
        elif abs(mean) + 3 * error < math.log(NOT_TO_BE_MISSED):
            verdict = "unchanged"
    return Change(math.exp(mean), verdict)
