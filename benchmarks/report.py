"""Verdicts on saved records, and their words and figures in Markdown."""

import fnmatch
import importlib.metadata
import itertools
import os
import platform
import re
import statistics
import sys
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.remote import TORCHRL_DIRECTORY
from benchmarks.uncertainty import judge

PACKAGES = ["torch", "tensordict", "torchrl", "gymnasium", "stable_baselines3", "cpprb", "envpool"]
COLUMNS = ["Row", "rollick", "Peers", "Ratio", "First call", "Result"]
UNMEASURED = "not yet measured"
VERDICTS = ["failed", "missed", "skipped", "undecided", UNMEASURED, "met", "reported"]
"""From the worst to the best."""
TALLY_ORDER = ["met", "undecided", "missed", "failed", "skipped", "reported", UNMEASURED]


def matches(name, patterns):
    """Tell whether a row's name fits any of the patterns, in which brackets stand for themselves."""
    return any(fnmatch.fnmatchcase(name, pattern.replace("[", "[[]")) for pattern in patterns)


def choose(areas, patterns, suite):
    """Return ``(area, row)`` for each of the suite's rows that the patterns name, or for all if there are none."""
    everything = [(area, row) for area, rows in areas.items() for row in rows]

    def named(some):
        return [(area, row) for area, row in everything if area in some or matches(row.name, some)]

    for pattern in patterns:
        suites = {row.suite for _, row in named([pattern])}
        if not suites:
            raise LookupError(
                f"No row or area fits {pattern!r}. `python -m benchmarks --list` names the rows."
            )
        if suite not in suites:
            raise LookupError(
                f"{pattern!r} fits only rows of the suite {min(suites)!r}, and this is {suite!r}."
            )
    return [(area, row) for area, row in (named(patterns) if patterns else everything) if row.suite == suite]


def describe_machine(device="cpu"):
    """Return the hardware and the versions in use, as a sentence."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    if device.startswith("cuda"):
        import torch

        hardware += f" and an {torch.cuda.get_device_name(device)}"
    # An editable install's metadata keeps the version that it was made with.
    versions = [f"rollick {importlib.import_module('rollick').__version__}"]
    path = [*sys.path, str(TORCHRL_DIRECTORY)]
    versions += [
        f"{package} {installed.version}"
        for package in PACKAGES
        for installed in itertools.islice(importlib.metadata.distributions(name=package, path=path), 1)
    ]
    return f"{hardware}, {platform.system()}, Python {platform.python_version()}; {', '.join(versions)}."


def summarize(mean, records):
    """Return the record of a `GeometricMean` over an area's records, or None while none of them has a ratio."""
    members = [record["ratios"] for name, record in records.items() if matches(name, mean.patterns)]
    ratios = [found[mean.peer]["median"] for found in members if mean.peer in found]
    if not ratios:
        return None
    value = round(statistics.geometric_mean(ratios), 3)
    ours = dict.fromkeys(["median", "low", "high"], value)
    return {
        "contenders": {"rollick": ours | {"remark": f"against {mean.peer}, over {len(ratios)} rows"}},
        "ratios": {},
    }


def bounds(row):
    """Return the limits on rollick's own number."""
    return {key: value for key in ("at_most", "at_least") if (value := getattr(row, key, None)) is not None}


def judgements(row, record):
    """Return the outcome for each of the row's targets and bounds."""
    ratios, ours = record["ratios"], record["contenders"].get("rollick", {})
    found = [
        judge(ratios[peer], least) if peer in ratios else UNMEASURED for peer, least in row.targets.items()
    ]
    return found + ([judge(ours, **bounds(row))] if bounds(row) and "median" in ours else [])


def verdict(row, record):
    """Return the worst of a row's outcomes, which is "reported" if it has no target."""
    if record is None:
        return UNMEASURED
    errors = [result["error"] for result in record["contenders"].values() if "error" in result]
    outcomes = [*(error.partition(":")[0] for error in errors), *judgements(row, record), "reported"]
    return min(outcomes, key=VERDICTS.index)


def tally(verdicts):
    """Return how many there are of each verdict, in words."""
    return ", ".join(emphasized(kind, f"{verdicts.count(kind)} ") for kind in TALLY_ORDER if kind in verdicts)


def emphasized(outcome, prefix=""):
    return f"**{prefix}{outcome}**" if outcome in ("missed", "failed") else prefix + outcome


def cells(row, record):
    """Return the text under each of `COLUMNS`."""
    results, ratios = (record["contenders"], record["ratios"]) if record else ({}, {})
    goals = []
    for peer in dict.fromkeys([*row.targets, *ratios]):
        target = f", target {row.targets[peer]:g}×" if peer in row.targets else ""
        goals.append(f"{peer}{' ' + ratio_text(ratios[peer]) if peer in ratios else ''}{target}")
    goals += bounds_text(row)
    firsts = [result.get("start_up", result.get("first_call")) for result in results.values()]
    return [
        f"`{row.name}`",
        cost(row, results["rollick"]) if "rollick" in results else "",
        "; ".join(f"{peer} {cost(row, result)}" for peer, result in results.items() if peer != "rollick"),
        "; ".join(goals),
        " / ".join(map(duration, filter(None, firsts))),
        emphasized(verdict(row, record)),
    ]


def table(columns, rows):
    """Return a Markdown table."""
    rows = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def write_between_markers(page, text, marker="results"):
    """Replace a generated part of a page, or add one at its end."""
    start, end = f"<!-- {marker}: start -->", f"<!-- {marker}: end -->"
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before.rstrip()}\n\n{start}\n{text}\n{end}{rest.partition(end)[2].rstrip()}\n")


def bounds_text(row):
    """Return each of a row's bounds in words."""
    return [f"{key.replace('_', ' ')} {value:g}" for key, value in bounds(row).items()]


def ratio_text(figures):
    """Return a ratio, with its interval if it has one."""
    low, high = digits(figures["low"]), digits(figures["high"])
    return f"{digits(figures['median'])}×" + (f" ({low} to {high})" if low != high else "")


def cost(row, result):
    """Return a contender's figure with its unit, or what went wrong."""
    if "error" in result:
        return result["error"]
    median = result["median"]
    text = f"{duration(median)}/{row.unit}" if isinstance(row, Row) else f"{digits(median)} {row.unit}"
    return f"{text} ({result['remark']})" if result.get("remark") else text


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{digits(seconds / size)} {unit}"
    return f"{digits(seconds * 1e9)} ns"


def digits(value):
    return f"{float(f'{value:.3g}'):,.10g}"
