"""`python -m benchmarks.verify`: puts the work that the rows time through `pg.check`, a kernel at a time."""

import argparse
import sys
from functools import partial

import parigrad as pg
from benchmarks import machine
from benchmarks.results import OURS, Result
from benchmarks.rows import ROWS

CALLS = {name: row.calls for name, row in ROWS.items() if row.calls}


def is_clean(name):
    """Prints a line for each call of the row. An error ends that row alone."""
    outcome, verdicts = Result(name), []
    with outcome.attempt(OURS):
        for title, call in CALLS[name]():
            report = pg.check(partial(call.func, **call.keywords), *call.args)
            print(f"{name}: {title}: {report!r}", flush=True)
            verdicts.append(report.ok and bool(report.kernels))
    for problem in outcome.problems:
        print(f"{name}: {problem}", flush=True)
    return all(verdicts) and not outcome.problems


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verify", description="Runs pg.check on the rows' work.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(CALLS)}; by default all that can run here")
    names = parser.parse_args().rows or [name for name in CALLS if pg.is_available(ROWS[name].device)]
    if unknown := [name for name in names if name not in CALLS]:
        parser.error(f"there is no row {unknown[0]!r} to check. Choose from {', '.join(CALLS)}.")
    machine.keep_freed_memory()
    if failed := [name for name in names if not is_clean(name)]:
        print(f"Not clean: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
