"""Runs a range of seeds on one device: `PYTHONPATH=tests/helpers python -m random_programs.campaign --help`."""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback
from collections import Counter

import parigrad as pg
from parigrad.compiler import pipeline, verifier
from parigrad.parity.findings import BUGS
from parigrad.parity.watching import Watch
from parigrad.runtime import sized
from random_programs.thresholds import MAX_ELEMENTS_RARELY
from random_programs.trials import SHIFTS, run_seed


def _failure(seed, options):
    try:
        if not options.check:
            return run_seed(seed, options.most, options.run_time_sizes)
        with (watch := Watch()).watching():
            run_seed(seed, options.most, options.run_time_sizes)
    except Exception:
        return traceback.format_exc(limit=-3)
    faults = [x for report in watch.reports for x in report.faults if x.kind in BUGS]
    return "\n".join([*watch.failures, *map(str, faults)]) or None


def _fail_with(error):
    raise error


def _serve(connection, options):
    pipeline.run_pass, sized.on_failure = verifier.run_verified, _fail_with
    with pg.default_device(options.device):
        for seed in iter(connection.recv, None):
            connection.send(_failure(seed, options))


def _outcomes(options):
    """Each seed that ended in time, and how it failed, if it did. A process that crashes is replaced."""
    context, seeds = multiprocessing.get_context("spawn"), iter(range(options.first, options.first + options.count))
    deadline, running = time.monotonic() + options.seconds, {}

    def hand_out(connection=None, process=None):
        if (seed := next(seeds, None)) is None:
            if connection is not None:
                connection.send(None)
                process.join()
            return
        if connection is None:
            connection, theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(theirs, options), daemon=True)).start()
            theirs.close()
        connection.send(seed)
        running[connection] = process, seed, time.monotonic()

    for _ in range(options.processes):
        hand_out()
    while running and (left := deadline - time.monotonic()) > 0:
        for connection in multiprocessing.connection.wait(list(running), left):
            process, seed, _ = running.pop(connection)
            try:
                yield seed, connection.recv()
                hand_out(connection, process)
            except (EOFError, ConnectionError):
                process.join()
                yield seed, f"The process ended with status {process.exitcode}."
                hand_out()
    for process, seed, start in running.values():
        print(f"seed {seed} was stopped after {time.monotonic() - start:.0f} s")
        process.kill()


def main():
    parser = argparse.ArgumentParser(description="Runs random programs against NumPy. Exits with 1 if any is wrong.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help=f"of seeds, each run in {len(SHIFTS)} sizes")
    parser.add_argument("--seconds", type=float, default=3600, help="stop after so long")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--most", type=int, default=MAX_ELEMENTS_RARELY, help="elements in an array, roughly")
    parser.add_argument("--check", action="store_true", help="also hold every plan to what `parigrad check` does")
    parser.add_argument("--run-time-sizes", action="store_true", help="also compare the bits of general kernels")
    options, counts = parser.parse_args(), Counter()
    if options.processes > 1:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for seed, failure in _outcomes(options):
        counts[failure is None] += 1
        if failure is not None:
            print(f"FAILED seed {seed}\n{failure}\n", flush=True)
    print(
        f"{options.device}: {counts[True]} seeds passed ({counts[True] * len(SHIFTS)} programs), {counts[False]} failed"
    )
    return int(counts[False] > 0 or not counts[True])


if __name__ == "__main__":
    sys.exit(main())
