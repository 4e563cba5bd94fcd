"""Each rank's side of the tests of training. In a world of one, the same functions give what is expected."""

import gc
import os
import tempfile

import numpy as np

import parigrad as pg
from parigrad import distributed, nn, optim
from parigrad.distributed import world
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss
from parigrad.nn import functional as F
from ranks import nccl_calls


def _own(batch):
    return batch[distributed.rank() :: distributed.world_size()]


def _arrays(named):
    return {name: x.numpy() for name, x in named.items()}


def _gpt(shard):
    pg.random.seed(distributed.rank())  # Only rank 0's weights count.
    model = GPT(GPTConfig(layers=1, width=32, heads=2, context=16, vocabulary=33))
    trainer = pg.Trainer(model, lambda m, x: next_token_loss(m, x[:, :-1], x[:, 1:]), lr=3e-3, shard_optimizer=shard)
    starts = np.random.default_rng(0).integers(0, 33, (50, 24, 1))
    losses = [trainer.step(_own(start + 2 * np.arange(17)) % 33).loss for start in starts]
    return losses, _arrays(model.state_dict())


def gpt():
    return _gpt(shard=False)


def sharded_gpt():
    return _gpt(shard=True)


def bad_label_on_one_rank():
    """Gives the steps at which a read raised, and the weights, without and with a sharded optimizer."""
    ends = []
    for shard in (False, True):
        pg.random.seed(0)
        model = nn.Linear(3, 4)
        trainer = pg.Trainer(model, lambda m, x, y: F.cross_entropy(m(x), y), lr=0.1, shard_optimizer=shard)
        rows, raised = np.random.default_rng(0).standard_normal((6, 3), np.float32), []
        for number, last in enumerate((1, 9, 2, 3)):
            try:
                trainer.step(_own(rows), _own(np.array([0, 1, 2, 3, 0, last])))["loss"]
            except IndexError:
                raised.append(number)
        ends.append((raised, trainer.global_step, model.weight.numpy()))
    return ends


def _squared_error(model, rows):
    return F.mse_loss(model(rows[:, :5]), rows[:, 5:])


def small_trainer(make_optimizer=optim.AdamW, **settings):
    """No size divides by 2, and the last bias is smaller than any world of several."""
    pg.random.seed(distributed.rank())
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    return pg.Trainer(model, _squared_error, optimizer=make_optimizer(model.parameters(), lr=0.01), **settings)


def feed(trainer, numbers):
    """Micro-batches of 24 rows. In every third, the last of several ranks has none and a loss that is NaN."""
    losses, size = [], distributed.world_size()
    for number in numbers:
        rows = np.random.default_rng(number).standard_normal((24, 6), np.float32)
        cuts = [24] * (size - 1) if number % 3 == 0 else range(1, size)
        own = np.split(rows, cuts)[distributed.rank()]
        metrics = trainer.step(own if len(own) else np.full((23, 6), np.nan, np.float32), weight=len(own))
        losses += [] if metrics is None else [(metrics.loss, metrics.grad_norm)]
    return losses


def accumulated():
    """Goes on from a save between two micro-batches, with the other choice of sharding."""
    first, second = (small_trainer(grad_accum_steps=2, shard_optimizer=shard) for shard in (True, False))
    losses = feed(first, range(5))
    with tempfile.TemporaryDirectory() as own:
        path = os.path.join(world.broadcast_object(own), "state.safetensors")
        first.save(path)
        second.load(path)
        with open(path, "rb") as file:
            saved = file.read()
        world.barrier()
    losses += feed(second, range(5, 8))
    first._load_state(second._state())
    return losses + feed(first, range(8, 12)), saved


def sharded_muon():
    trainer = small_trainer(
        lambda *args, lr: optim.Muon(*args, lr, ns_dtype=pg.float32, ns_steps=2), shard_optimizer=True
    )
    rows = np.random.default_rng(0).standard_normal((5, 24, 6), np.float32)
    for batch in map(_own, rows):
        loss, grads = pg.value_and_grad(_squared_error)(trainer.model, pg.asarray(batch))
        trainer.apply(grads, loss)
    return _arrays(trainer._state())


def dropout_masks():
    pg.random.seed(0)
    model = nn.Module()
    model.weight = nn.Parameter(pg.ones(64))
    seen = pg.zeros(64)

    def loss(model):
        seen[...] = F.dropout(pg.ones(64), 0.5)
        return (model.weight * seen).sum()

    pg.Trainer(model, loss).step()
    return seen.numpy(), pg.random.uniform((4,)).numpy()


def held_bytes():
    def held(shard):
        gc.collect()
        device = (weight := pg.asarray(np.ones(1 << 18, np.float32))).device
        pg.synchronize()
        before = pg.stats(device).live_bytes
        trainer = pg.Trainer({"w": weight}, shard_optimizer=shard)
        assert trainer.apply({"w": weight * 1}, 0.0).step == 1
        pg.synchronize()
        return pg.stats(device).live_bytes - before

    return held(False), held(True)


def exact_weights():
    def trained(device, shard):
        with pg.default_device(device), pg.exact():
            trainer = small_trainer(shard_optimizer=shard)
            for batch in np.random.default_rng(0).standard_normal((5, 24, 6), np.float32):
                trainer.step(_own(batch))
        return _arrays(trainer._state())

    device = pg.zeros(()).device
    return trained("cpu", False), trained("cpu" if device.kind == "webgpu" else device, True)


def failed_save():
    try:
        pg.Trainer({"w": pg.ones(2)}).save(os.path.join(__file__, "beneath a file"))
    except pg.FileError as error:
        return str(error)


def calls_into_nccl():
    return dict(nccl_calls.counts)


CASES = [
    gpt,
    sharded_gpt,
    bad_label_on_one_rank,
    calls_into_nccl,
    accumulated,
    sharded_muon,
    dropout_masks,
    held_bytes,
    exact_weights,
    failed_save,
]
