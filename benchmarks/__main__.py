"""Run rollick beside its peers, save each row as it ends, and write the tables of the performance pages."""

import argparse
import compileall
import contextlib
import signal
import sys

from benchmarks import pages, report
from benchmarks.harness import GeometricMean
from benchmarks.remote import ROOT
from benchmarks.rows import load_areas
from benchmarks.runner import Runner


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="names of rows or areas; * and ? are wildcards")
    parser.add_argument("--suite", default="main", choices=["main", "compiled", "long"])
    parser.add_argument("--quick", action="store_true", help="short rounds on CPU time; saves nothing")
    parser.add_argument(
        "--only",
        type=lambda names: names.split(","),
        default=[],
        help="the contenders to run, such as rollick or rollick,sb3; saves nothing",
    )
    parser.add_argument("--unmet", action="store_true", help="leave out rows whose saved result is good")
    parser.add_argument("--list", action="store_true", help="print the chosen rows' names and stop")
    parser.add_argument("--pages", action="store_true", help="write the pages from what is saved, and stop")
    parser.add_argument("--python", help="the interpreter that runs the contenders")
    return parser.parse_intermixed_args()


def main():
    options = parse_arguments()
    areas = load_areas()
    if options.pages:
        pages.write(areas)
        return
    try:
        chosen = report.choose(areas, options.patterns, options.suite)
    except LookupError as error:
        sys.exit(str(error))
    if options.unmet:
        saved = pages.saved_records()
        chosen = [
            (a, row)
            for a, row in chosen
            if report.verdict(row, saved.get(row.name)) not in ("met", "reported")
        ]
    if not chosen:
        sys.exit("No row is left to run.")
    if options.list:
        print("\n".join(row.name for _, row in chosen))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen process is left behind
    compileall.compile_dir(ROOT / "src", quiet=1)  # as pip has done for the peers
    saving = not (options.quick or options.only)
    records, failed = {}, []
    for area in dict(chosen):
        with contextlib.closing(Runner(area, options.python, options.quick, options.only)) as runner:
            for row in [row for home, row in chosen if home == area]:
                record = report.summarize(row, records) if isinstance(row, GeometricMean) else runner.run(row)
                if record is None:
                    continue
                records[row.name] = record
                print(" | ".join(report.cells(row, record)), flush=True)
                if report.verdict(row, record) == "failed":
                    failed.append(row.name)
                if saving:
                    pages.save(row.name, record, areas)
    if saving:
        pages.write(areas)
    if failed:
        sys.exit(f"Failed to run: {', '.join(failed)}")


if __name__ == "__main__":
    main()
