"""Each rank's side of the tests of saving and resuming what differs among ranks."""

import os
import tempfile

import parigrad as pg
from parigrad import distributed, optim
from parigrad.distributed import world


def _reloaded(saved, loaded, between=lambda: None):
    with tempfile.TemporaryDirectory() as own:
        saved.save(path := os.path.join(world.broadcast_object(own), "state.safetensors"))
        between()
        loaded.load(path)
        world.barrier()
    return loaded


def narrow_weights():
    """No update could move a weight by itself. The state goes from sharded to whole and back."""

    def made(shard):
        parameters = {"w": pg.ones(5, pg.bfloat16)}
        optimizer = optim.SGD(parameters, lr=2**-13)
        return pg.Trainer(parameters, optimizer=optimizer, max_grad_norm=None, shard_optimizer=shard)

    trainer = made(True)
    for shard in (False, True, False):
        for _ in range(11):
            trainer.apply({"w": pg.arange(5).astype(pg.bfloat16)}, 0.0)
        trainer = _reloaded(trainer, made(shard))
    return trainer.model["w"].tolist(), trainer.optimizer.state_dict()["w.master_weight"].tolist()


def own_streams():
    pg.random.seed(distributed.rank())
    trainer, draws = pg.Trainer({"w": pg.ones(1)}), []
    _reloaded(trainer, trainer, lambda: draws.append(pg.random.bits(2).tolist()))
    return draws[0], pg.random.bits(2).tolist()


def streams_from_fewer_ranks():
    """The next draw after loading what one process saved: when the ranks had one seed, and when each had its own."""
    trainer, draws = pg.Trainer({"w": pg.ones(1)}), []
    pg.random.seed(100)
    state = trainer._state() | {"trainer.random": pg.random.get_state()[None]}
    for seed in (0, distributed.rank()):
        pg.random.seed(seed)
        trainer._load_state(state)
        draws.append(pg.random.bits().item())
    return draws


CASES = [narrow_weights, own_streams, streams_from_fewer_ranks]
