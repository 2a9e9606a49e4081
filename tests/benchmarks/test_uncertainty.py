import math
import random

import pytest

from benchmarks import uncertainty
from benchmarks.uncertainty import change, enough_rounds, interval, judge


@pytest.mark.parametrize(("count", "left_out"), [(1, 0), (4, 0), (5, 0), (7, 0), (8, 1), (11, 2), (20, 5)])
def test_an_interval_has_the_ends_of_the_sign_test(count, left_out):
    figures = interval(range(count, 0, -1))
    assert figures == {"median": (count + 1) / 2, "low": 1 + left_out, "high": count - left_out}


def test_an_interval_holds_the_true_median_nine_times_in_ten():
    draw = random.Random(0)
    found = [interval([draw.lognormvariate(0, 1) for _ in range(11)]) for _ in range(1000)]
    assert sum(figures["low"] <= 1 <= figures["high"] for figures in found) >= 900


def test_a_bound_inside_the_interval_is_undecided():
    figures = {"median": 4, "low": 3.8, "high": 4.3}
    assert [judge(figures, least) for least in (3.8, 4.1, 4.4)] == ["met", "undecided", "missed"]
    assert [judge(figures, at_most=most) for most in (4.3, 3.9, 3.7)] == ["met", "undecided", "missed"]


def test_rounds_stop_when_narrow_or_out_of_time_and_later_while_undecided():
    narrow, wide = [{"low": 4, "high": 4.1}], [{"low": 4, "high": 6}]
    assert enough_rounds(5, 0.5, narrow, undecided=False)
    assert not enough_rounds(2, 0.2, narrow, undecided=False)
    assert not enough_rounds(9, 0.9, wide, undecided=False)
    assert enough_rounds(3, 1.0, wide, undecided=False)
    assert not enough_rounds(30, 3.0, narrow, undecided=True)
    assert enough_rounds(40, 4.0, wide, undecided=True)


def compared(draw, slowdown, between_processes):
    """Take pairs as the command does, on a machine that drifts and now and then stalls."""

    def cost(level):
        return math.exp(level + draw.gauss(0, 0.03)) * (2 if draw.random() < 0.05 else 1)

    pairs = []
    while len(pairs) < uncertainty.MOST_PAIRS:
        base, tree = draw.gauss(0, between_processes), draw.gauss(0, between_processes)
        drifts = [draw.gauss(0, 0.2) for _ in range(7)]
        pairs.append([(cost(base + drift), slowdown * cost(tree + drift)) for drift in drifts])
        if change(pairs).verdict != "noisy":
            break
    return change(pairs).verdict


@pytest.mark.parametrize("between_processes", [0, 0.04, 0.15])
def test_a_commit_against_itself_flags_at_most_one_row_in_twenty(between_processes):
    draw = random.Random(0)
    verdicts = [compared(draw, 1, between_processes) for _ in range(400)]
    assert verdicts.count("improved") + verdicts.count("worsened") <= 20


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.2, "worsened"), (1 / 1.2, "improved")])
def test_a_change_of_a_fifth_is_flagged(slowdown, verdict):
    draw = random.Random(0)
    assert [compared(draw, slowdown, 0.04) for _ in range(200)].count(verdict) >= 195


def test_many_rounds_in_two_processes_prove_nothing():
    assert change([[(1.0, 1.3)] * 1000]).verdict == "noisy"
