"""Runs the `CASES` of a module on this rank, and keeps what each gives in a folder."""

import importlib
import pickle
import sys
import traceback
from pathlib import Path

import parigrad as pg
from ranks import nccl_calls

module, folder, route = sys.argv[1:]
nccl_calls.watch(mock=route == "mock")
for case in importlib.import_module(module).CASES:
    try:
        result = pickle.dumps(case())
    except Exception:  # The later cases may still have something to tell.
        traceback.print_exc()
    else:
        Path(folder, f"{case.__name__}.{pg.distributed.rank()}").write_bytes(result)
