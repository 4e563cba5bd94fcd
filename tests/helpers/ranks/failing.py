"""Trains without end, but for what befalls rank 1: `python -m ranks.failing FATE`."""

import os
import signal
import sys

import numpy as np

import parigrad as pg
from parigrad import distributed

fate = sys.argv[1]
if fate == "early" and "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
    raise ValueError("the data is missing")
is_victim = distributed.rank() == 1
if fate == "shape":
    distributed.all_reduce(np.ones((2, 3) if is_victim else (3, 2), np.float32))
if fate == "compiled shape":
    pg.compile(distributed.all_gather)(np.ones(4 if is_victim else 5, np.float32)).numpy()
trainer = pg.Trainer({"w": pg.ones(4 if is_victim and fate == "model" else 3)}, lambda model: model["w"].sum())
while True:
    if trainer.step().step == 3 and is_victim:
        if fate == "exception":
            raise ValueError("the data is missing")
        if fate == "exit":
            sys.exit(0)
        if fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == "lone save":
            trainer.save(sys.argv[2])
