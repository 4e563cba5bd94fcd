"""Where collectives lie in a step's plan, and that our calls fit NCCL's own header."""

import ctypes
import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from simulated_gpu.backend import simulated_cuda

import parigrad as pg
from parigrad import nn
from parigrad.backends import backend_for
from parigrad.backends.executable import NativeExecutable
from parigrad.distributed import collectives, nccl
from parigrad.runtime import loaded_executable

LAYERS, WIDTH = 4, 32


@pytest.fixture
def plans(monkeypatch):
    """Those that run, in a world of one that collectives with itself, with a bucket for each layer."""
    monkeypatch.setenv("PARIGRAD_COLLECTIVES", "host")
    monkeypatch.setattr(collectives, "BUCKET_BYTES", 4 * WIDTH * (WIDTH + 2))
    seen = []
    loaded_executable.watchers.append(watcher := lambda running, inputs: seen.append(running.plan))
    yield seen
    loaded_executable.watchers.remove(watcher)


def new_trainer(**settings):
    pg.random.seed(0)
    model = nn.Sequential(*[layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())])
    return pg.Trainer(model, lambda model, x: (model(x) ** 2).mean(), **settings)


def outline(plan):
    """A letter for each product, each start of a collective and each wait for one."""
    letters = {"matmul": "m", "collective": "s", "await_collective": "w"}
    return "".join(letters.get(getattr(step.spec, "op", None), "") for step in plan.steps)


BATCH = np.random.default_rng(0).standard_normal((8, WIDTH), np.float32)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("weight", [1, 3])
def test_each_bucket_leaves_during_the_backward_pass_and_is_awaited_after_it(device, plans, weight):
    new_trainer().step(BATCH, weight=weight)
    # One more, with the first bucket, tells the other ranks of any index out of range.
    assert re.fullmatch(f"m+ss(m+s){{{LAYERS - 1}}}w{{{LAYERS + 1}}}", outline(plans[-1]))


def test_only_the_last_micro_batch_collectives(plans):
    with pg.default_device("cpu"):
        trainer = new_trainer(grad_accum_steps=3)
        starts = []
        for _ in range(3):
            trainer.step(BATCH)
            starts.append(outline(plans[-1]).count("s"))
    assert starts == [0, 0, LAYERS + 1]


def test_gradients_are_summed_where_they_lie(plans):
    with pg.default_device("cpu"):
        new_trainer().step(BATCH)
    starts = [step for step in plans[-1].steps if step.ops == ("collective",)]
    pairs = [pair for x in starts for pair in zip(x.arguments[0], x.arguments[0][x.input_count :], strict=False)]
    assert [old == new for old, new in pairs if old.nbytes > 4] == [True] * 2 * LAYERS


def test_a_step_through_the_host_has_the_result_of_one_without_collectives_on_cudas_kernels(plans, monkeypatch):
    with simulated_cuda():
        parallel = new_trainer(shard_optimizer=True)
        monkeypatch.delenv("PARIGRAD_COLLECTIVES")
        alone = new_trainer()
        for trainer in (alone, parallel):
            trainer.step(BATCH)
        assert "s" in outline(plans[-1])
        for name, expected in alone.model.state_dict().items():
            np.testing.assert_allclose(parallel.model.state_dict()[name].numpy(), expected.numpy(), atol=1e-6)


def test_the_checker_refuses_an_collective(plans):
    with pytest.raises(pg.distributed.RankError, match="without a launcher"):
        pg.check(pg.distributed.all_reduce, pg.ones(3, device="cpu"))


def test_our_declarations_are_those_of_nccls_header():
    wheels = importlib.util.find_spec("nvidia")
    headers = [Path(x, "nccl/include/nccl.h") for x in (wheels and wheels.submodule_search_locations) or ()]
    header = next((path.read_text() for path in headers if path.exists()), None) or pytest.skip("NCCL is missing")

    def as_ctypes(declared):
        kind = re.sub(r"const |\w+$| ", "", declared.strip())
        pointers = {"ncclUniqueId*": nccl.UniqueId, "ncclComm_t*": ctypes.c_void_p}
        plain = dict.fromkeys(["void*", "ncclComm_t", "cudaStream_t"], ctypes.c_void_p)
        plain |= dict.fromkeys(["int", "ncclDataType_t", "ncclRedOp_t", "ncclResult_t"], ctypes.c_int)
        plain |= {"size_t": ctypes.c_size_t, "ncclUniqueId": nccl.UniqueId}
        return ctypes.POINTER(pointers[kind]) if kind in pointers else plain[kind]

    for name, arguments in nccl.SIGNATURES.items():
        declared = re.search(rf"^(?:ncclResult_t|const char\*) +{name}\(([^)]*)\)", header, re.MULTILINE)[1]
        assert [as_ctypes(x) for x in declared.split(",") if x.strip() not in ("", "void")] == arguments, name
    for name, number in (nccl.TYPES | {"sum": nccl.SUM}).items():
        assert re.search(rf"nccl{name.capitalize()} *= {number}\b", header), name
    assert re.search(rf"NCCL_UNIQUE_ID_BYTES {ctypes.sizeof(nccl.UniqueId)}\b", header)
    assert nccl.library().ncclGetErrorString(0) == b"no error"


def test_a_loop_cannot_be_stopped_in_a_plan_that_other_ranks_count_on(plans):
    def counted(x):
        return pg.scan(lambda count, _: (count + 1, None), x, length=3)[0]

    x = pg.asarray([1.0, 2.0], device="cpu")
    assert counted(x).tolist() == pg.distributed.all_reduce(counted(x)).tolist() == [4, 5]
    programs = [
        loaded_executable.LoadedExecutable(NativeExecutable(plan), backend_for(x.device), replayed=False)
        for plan in plans
    ]
    assert [each.has_stoppable_loop for each in programs] == [True, False]
