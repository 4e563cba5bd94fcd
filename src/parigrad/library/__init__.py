"""The ops that have kernels of their own, each whole in one folder.

| File | What it holds |
|---|---|
| op.py | The op's record. It imports none of the others, each of which loads when it is first needed. |
| lowering.py | Which kernels run it, for which sizes. Without this file, an implementation gets the node as it is. |
| cpu.py, gpu.py | Its implementations, each of which says what it supports. common.py has what they share. |
| bounds.py | The float64 reference of each kernel, with its error bound. |
| cost.py | The FLOPs of each kernel, and its traffic if it does not touch all of its arrays. |
"""

import functools
import importlib
from pathlib import Path

from parigrad.graph.op import lowered_op_loaders


@functools.cache
def load(part: str) -> None:
    """Imports the file of this name from each op's folder, which registers what it defines."""
    for path in sorted(Path(__file__).parent.glob(f"*/{part}.py")):
        importlib.import_module(f"{__name__}.{path.parent.name}.{part}")


lowered_op_loaders.append(functools.partial(load, "lowering"))
