"""Take contenders through a row in turn, and record what they cost."""

import itertools
import os
import statistics
import time
from pathlib import Path

from benchmarks import contender as there
from benchmarks import report, uncertainty
from benchmarks.harness import COMPILED_PEERS, Measure, Miss, Skip, family
from benchmarks.remote import ROOT, TORCHRL_DIRECTORY, Remote, RemoteError

PEERS_PYTHON = Path(os.environ.get("PEERS_PYTHON", ROOT / ".venv-peers" / "bin" / "python"))
ROUNDS = 10
"""A contender's time is cut into this many rounds."""


def describe(error):
    """Return one line on a `RemoteError`, which starts with "skipped", "missed" or "failed"."""
    last_line = str(error).strip().splitlines()[-1]
    for kind, word in ((Skip, "skipped"), (Miss, "missed")):
        if last_line.startswith(prefix := f"{kind.__module__}.{kind.__name__}: "):
            return f"{word}: {last_line.removeprefix(prefix)}"
    return f"failed: {last_line[:200]}"


def ratios(samples):
    """Return the interval of each peer's cost over ours, round by round, for the peer's fastest form."""
    peers = sorted(set(samples) - {"rollick"}, key=lambda name: statistics.median(samples[name]))
    found = {}
    for name in peers if "rollick" in samples else []:
        turns = zip(samples[name], samples["rollick"], strict=True)
        found.setdefault(family(name), uncertainty.interval([theirs / ours for theirs, ours in turns]))
    return found


class Runner:
    """The contenders' processes for one area. They outlive a row, because their imports take seconds."""

    def __init__(self, area, python=None, quick=False, only=()):
        self.area, self.python, self.quick, self.only = area, python, quick, only
        self.remotes = {}

    def run(self, row):
        """Return the row's record. A contender that fails has an "error" in place of its figures."""
        self.row = row
        self.results = {name: {} for name in row.contenders if not self.only or family(name) in self.only}
        self.samples = {name: [] for name in self.results}
        for name in set(self.results).intersection(COMPILED_PEERS) if not PEERS_PYTHON.exists() else []:
            self.results[name]["error"] = "skipped: needs make .venv-peers/installed"
        if row.pinned:
            self.close()
        if isinstance(row, Measure):
            self._measure()
        else:
            self._time()
        if row.pinned:
            self.close(patience=0)  # they have cleaned up, and Python is slow to exit
        return self._record()

    def close(self, patience=10):
        """End every contender's process."""
        while self.remotes:
            self.remotes.popitem()[1].close(patience)

    def _record(self):
        sound = {name: samples for name, samples in self.samples.items() if "error" not in self.results[name]}
        contenders = {
            name: result | uncertainty.interval(sound[name]) if name in sound else result
            for name, result in self.results.items()
        }
        return {"contenders": contenders, "ratios": ratios(sound)}

    def _is_undecided(self):
        return "undecided" in report.judgements(self.row, self._record())

    def _measure(self):
        repeats = 1 if self.quick else self.row.repeats
        for turn in range(1, 2 * repeats + 1):
            for name, result in self.results.items():
                if answer := self._ask(name, there.measure, self.area, self.row.name, name):
                    self.samples[name].append(answer[0])
                    result["remark"] = answer[1]
            if turn >= repeats and not self._is_undecided():
                return

    def _time(self):
        row = self.row
        for name, result in self.results.items():
            launch = time.perf_counter()
            if seconds := self._ask(name, there.prepare, self.area, row.name, name):
                result["first_call"] = float(f"{seconds:.3g}")
                if row.pinned:
                    result["start_up"] = round(time.perf_counter() - launch, 1)
        budget = row.seconds * (0.3 if self.quick else 1)
        cpu_time = self.quick and not row.multiprocess

        def take_turn():
            return {
                name: self._ask(name, there.time_round, name, budget / ROUNDS, cpu_time)
                for name in self.results
            }

        take_turn()  # warms up
        start = time.perf_counter()
        for rounds in itertools.count(1):
            for name, seconds in take_turn().items():
                if seconds:
                    self.samples[name].append(seconds / row.per_call)
            record = self._record()
            timed = [result for result in record["contenders"].values() if "median" in result]
            share = (time.perf_counter() - start) / budget / max(len(timed), 1)
            intervals = list(record["ratios"].values()) or timed
            if uncertainty.enough_rounds(rounds, share, intervals, self._is_undecided()):
                break
        for name in self.results:
            if family(name) in self.remotes:
                self._call(name, there.clean_up)

    def _ask(self, name, function, *args):
        if "error" in self.results[name]:
            return None
        answer = self._call(name, function, *args)
        if getattr(self.row, "multiprocess", False):
            self.remotes[family(name)].freeze()
        return answer

    def _call(self, name, function, *args):
        if family(name) not in self.remotes:
            python = PEERS_PYTHON if name in COMPILED_PEERS else self.python
            source = TORCHRL_DIRECTORY if family(name) == "torchrl" else None
            self.remotes[family(name)] = Remote(python, self.row.pinned, source)
        try:
            return self.remotes[family(name)].call(function, *args, timeout=self.row.timeout)
        except RemoteError as error:
            if self.results[name].setdefault("error", describe(error)).startswith("failed"):
                print(f"{self.row.name}, {name}: {error}", flush=True)
            return None
