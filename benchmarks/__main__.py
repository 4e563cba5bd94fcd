"""The command: runs the chosen rows, and prints each as soon as it is done."""

import argparse
import gc
import json
import os
import sys
from pathlib import Path

# These pin OpenBLAS to slower kernels than the processor has, and it reads them as NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["JAX_PLATFORMS"] = "cpu"  # JAX is a peer on the CPU only, and would take most of a GPU's memory.

import parigrad as pg
from benchmarks import machine, report
from benchmarks.results import Result
from benchmarks.rows import ROWS


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times parigrad beside its peers.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; by default all that can run here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    parser.add_argument("--no-peers", action="store_true", help="time parigrad alone")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    return arguments


def results_of(name, peers):
    failure = Result("the row stopped")
    with failure.attempt(name):
        yield from ROWS[name].run(peers=peers)
    if failure.problems:
        yield failure


def main():
    arguments = parse_arguments()
    machine.keep_freed_memory()
    # Always in the table's order, small before large, since parigrad's peak memory is a high-water mark.
    names = [n for n, row in ROWS.items() if (n in arguments.rows if arguments.rows else pg.is_available(row.device))]
    record = {"machine": machine.describe({ROWS[name].device for name in names}), "results": []}
    print(report.heading(record["machine"]), flush=True)
    for name in names:
        for result in results_of(name, peers=not arguments.no_peers):
            print(report.line(name, result), flush=True)
            record["results"].append({"row": name, **vars(result), "ratio": result.ratio})
            if arguments.json:
                arguments.json.write_text(json.dumps(record, indent=2) + "\n")
        gc.collect()
    return int(any(result["problems"] for result in record["results"]))


if __name__ == "__main__":
    sys.exit(main())
