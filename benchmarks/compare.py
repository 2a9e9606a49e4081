"""Time rollick's side of the chosen rows at a commit and in the working tree, and report what changed."""

import argparse
import compileall
import contextlib
import math
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks import contender as there
from benchmarks import report, uncertainty
from benchmarks.commits import source_of
from benchmarks.harness import DEVICE, Row
from benchmarks.remote import ROOT, Remote, RemoteError
from benchmarks.rows import load_areas
from benchmarks.runner import describe

REPORT = ROOT / "benchmarks" / "out" / "compare.md"
COLUMNS = ["Row", "Max", "Mean", "Ops/s", "Ops/s at the base", "Change", ""]
ROUND_SECONDS, MOST_ROUNDS, ROW_SECONDS = 0.02, 7, 0.6


@dataclass
class Comparison:
    """What is known of one row."""

    area: str
    row: Row
    pairs: list = field(default_factory=list)
    """For each pair of processes, each round's ``(base's cost, tree's cost)``."""
    is_new: bool = False
    error: str = ""

    @property
    def verdict(self):
        if self.error or self.is_new:
            return self.error.partition(":")[0] or "new"
        return uncertainty.change(self.pairs).verdict if self.pairs else "noisy"

    def take_pair(self, base, tree, quick=False):
        """Time the row in two new processes. A row that the base cannot run is timed in the tree alone."""

        def ask(side, function, *args):
            if self.error or (side is base and self.is_new):
                return math.nan
            try:
                return side.call(function, *args, timeout=self.row.timeout)
            except RemoteError as error:
                if side is base:
                    self.is_new = True
                else:
                    self.error = describe(error)
                return math.nan
            finally:
                if self.row.multiprocess:
                    side.freeze()

        with ThreadPoolExecutor() as threads:
            list(
                threads.map(
                    lambda side: ask(side, there.prepare, self.area, self.row.name, "rollick"), [base, tree]
                )
            )
        cpu_time = quick and not self.row.multiprocess
        rounds, start = [], time.perf_counter()
        while len(rounds) < MOST_ROUNDS and time.perf_counter() - start < ROW_SECONDS:
            order = [base, tree] if (len(rounds) + len(self.pairs)) % 2 else [tree, base]
            costs = {side: ask(side, there.time_round, "rollick", ROUND_SECONDS, cpu_time) for side in order}
            rounds.append((costs[base] / self.row.per_call, costs[tree] / self.row.per_call))
        self.pairs.append(rounds)
        for side in (base, tree):
            with contextlib.suppress(RemoteError):
                side.call(there.clean_up)

    def cells(self):
        """Return the text under each of `COLUMNS`."""
        name = f"`{self.row.name}`"
        if self.error:
            return [name, "", "", "", "", "", self.error]
        base, tree = zip(*(costs for rounds in self.pairs for costs in rounds), strict=True)
        mean, unit = statistics.fmean(tree), self.row.unit
        ours = [name, report.duration(max(tree)), f"{report.duration(mean)}/{unit}", report.digits(1 / mean)]
        if self.is_new:
            return [*ours, "", "", "new"]
        change = uncertainty.change(self.pairs)
        counted = change.verdict in ("improved", "worsened")
        percent = f"{change.speed_up - 1:+.1%}"
        return [
            *ours,
            report.digits(1 / statistics.fmean(base)),
            f"**{percent}**" if counted else percent,
            "" if change.verdict == "unchanged" else change.verdict,
        ]


def markdown(base, comparisons, machine):
    """Return the report, with the rows that got worse first."""
    order = ["failed", "worsened", "improved", "new", "noisy", "skipped", "unchanged"]
    verdicts = [comparison.verdict for comparison in comparisons]
    others = [f"{verdicts.count(kind)} {kind}" for kind in order if kind in set(verdicts) - set(order[1:3])]
    lines = [found.cells() for found in sorted(comparisons, key=lambda found: order.index(found.verdict))]
    parts = [
        f"## Speed against `{base}`",
        f"{len(verdicts)} rows. **Improved: {verdicts.count('improved')}. Worsened: {verdicts.count('worsened')}.**"
        + (f" The rest: {', '.join(others)}." if others else ""),
        report.table(COLUMNS, lines),
        "Max is the slowest round. Change is in operations a second, from rounds taken side by side, and counts "
        f"if it is over {uncertainty.SMALLEST_CHANGE - 1:.0%} and beyond the noise. A noisy row could not be "
        f"settled in the time. Measured on {machine}",
    ]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("base", help="the commit to compare with")
    parser.add_argument("patterns", nargs="*", help="names of rows or areas; * and ? are wildcards")
    parser.add_argument("--suite", default="main", choices=["main", "compiled"])
    parser.add_argument("--quick", action="store_true", help="count CPU time, for a busy machine")
    parser.add_argument("--minutes", type=float, default=11, help="when to give up on noisy rows")
    options = parser.parse_intermixed_args()
    deadline = time.monotonic() + 60 * options.minutes
    areas = load_areas()
    try:
        chosen = report.choose(areas, options.patterns, options.suite)
        sources = source_of(options.base), ROOT / "src"
    except LookupError as error:
        sys.exit(str(error))
    comparisons = [Comparison(area, row) for area, row in chosen if isinstance(row, Row)]
    if not comparisons:
        sys.exit("Only timed rows can be compared, and the chosen ones take their own measurement.")
    compileall.compile_dir(ROOT / "src", quiet=1)  # as the base has been
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen process is left behind
    for pair in range(1, uncertainty.MOST_PAIRS + 1):
        unsettled = [found for found in comparisons if found.verdict == "noisy"]
        if pair > uncertainty.FEWEST_PAIRS:  # time may run out, so the largest changes go first
            unsettled.sort(key=lambda found: -abs(math.log(uncertainty.change(found.pairs).speed_up)))
        with contextlib.ExitStack() as stack:
            base, tree = (stack.enter_context(contextlib.closing(Remote(source=each))) for each in sources)
            for comparison in unsettled:
                if pair <= uncertainty.FEWEST_PAIRS or time.monotonic() < deadline:
                    comparison.take_pair(base, tree, options.quick)
                    print(f"Pair {pair}: {' | '.join(comparison.cells())}", file=sys.stderr, flush=True)
    text = markdown(options.base, comparisons, report.describe_machine(DEVICE))
    REPORT.write_text(text)
    print(text)
    if failed := [found.row.name for found in comparisons if found.verdict == "failed"]:
        sys.exit(f"Failed to run: {', '.join(failed)}")


if __name__ == "__main__":
    main()
