"""Names that load at their first use."""

import subprocess
import sys

# One thread has begun to load a package when another needs a module inside it.
TWO_THREADS = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import SourceFileLoader
import parigrad as pg

has_begun = threading.Event()

def create_slowly(loader, spec):
    if spec.name == "parigrad.nn":
        has_begun.set()
        time.sleep(1)

SourceFileLoader.create_module = create_slowly
with ThreadPoolExecutor(2) as pool:
    first = pool.submit(lambda: pg.nn.Linear)
    has_begun.wait()
    second = pool.submit(lambda: pg.Trainer)
    print(first.result().__name__, second.result().__name__)
"""
# Ctrl-C comes as each module has nearly loaded, so each runs twice.
INTERRUPTED = """
from importlib.machinery import SourceFileLoader
import parigrad as pg

load, seen = SourceFileLoader.exec_module, set()

def load_and_interrupt(loader, module):
    load(loader, module)
    if module.__name__.startswith("parigrad.") and module.__name__ not in seen:
        seen.add(module.__name__)
        raise KeyboardInterrupt

SourceFileLoader.exec_module = load_and_interrupt
while True:
    try:
        x = pg.ones(2, device="cpu")
        print(pg.Trainer({"w": x * 3}, lambda weights: (weights["w"] * x).sum()).step().loss, len(seen) > 10)
        break
    except KeyboardInterrupt:
        pass
"""


def printed_by(program):
    return subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, timeout=300).stdout


def test_threads_can_make_their_first_uses_at_once():
    assert printed_by(TWO_THREADS) == "Linear Trainer\n"


def test_a_first_use_that_was_interrupted_can_be_made_again():
    assert printed_by(INTERRUPTED) == "6.0 True\n"
