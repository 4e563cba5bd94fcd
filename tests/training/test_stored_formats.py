"""Each released version of the trainer file and the model folder opens, and damage to what we write is noticed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from damage import flipped_bits
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import parigrad as pg
from parigrad import nn, optim
from parigrad.training.model_folder import save_model

# Users hold files like these. Never write one again: add another beside it.
DATA = Path(__file__).parents[1] / "stored_samples"
RATE = 2**-10


class Scaled(nn.Module):
    def __init__(self):
        self.wide, self.narrow = pg.asarray([1.0, 2.0]), pg.asarray([1.0, -1.0], pg.bfloat16)

    def forward(self, x):
        if not hasattr(self, "mask"):
            self.mask = pg.ones(2)
        return (self.wide + self.narrow + self.mask) * x


def made_trainer(lr=RATE):
    """Each sample was saved after pg.random.seed(7) and three micro-batches of [1, 2], which is also each gradient."""
    (model := Scaled())(pg.ones(2))
    optimizer = optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    return pg.Trainer(model, lambda m, x: m(x).sum(), optimizer=optimizer, max_grad_norm=None, grad_accum_steps=2)


def assert_second_update(trainer, narrow_rates):
    assert trainer.step(pg.asarray([1.0, 2.0])).step == 2
    gradient = np.array([1, 2])
    assert_allclose(trainer.model.wide, [1, 2] - 2.5 * RATE * gradient, rtol=1e-7)
    masters = trainer.optimizer.state_dict()["narrow.master_weight"]
    assert_allclose(masters, [1, -1] - narrow_rates * RATE * gradient, rtol=1e-7)


def test_a_trainer_file_of_version_1_goes_on(device):
    """It holds the mask, which was trained then, and has neither settings nor master weights nor a random stream."""
    trainer = made_trainer()
    pg.random.seed(0)
    stream = pg.random.get_state().tolist()
    trainer.load(DATA / "trainer1.safetensors")
    assert_second_update(trainer, narrow_rates=1.5)
    assert (trainer.model.mask.tolist(), pg.random.get_state().tolist()) == ([1 - RATE, 1 - 2 * RATE], stream)


def test_a_trainer_file_of_version_2_goes_on(device):
    trainer = made_trainer(lr=0.5)
    trainer.load(DATA / "trainer2.safetensors")
    assert_second_update(trainer, narrow_rates=2.5)
    draw = pg.random.bits(4).tolist()
    pg.random.seed(7)
    assert draw == pg.random.bits(4).tolist()


def test_a_model_folder_of_version_1_gives_the_logits_that_it_gave(device):
    model, tokenizer = pg.models.load(DATA / "model1")
    logits = model(pg.asarray([tokenizer.encode("the ")]))
    assert_allclose(logits[0, -1, 97:101], [0.5116007, -0.0498156, 0.4144296, 0.5055279], atol=1e-5)


def test_no_flipped_bit_changes_what_is_loaded(tmp_path, on_cpu):
    def contents(arrays):
        return {name: (x.dtype, x.shape, np.asarray(x).tobytes()) for name, x in arrays.items()}

    arrays = {"a": np.array([[1, -2]], np.int32), "b": np.array(0.5, np.float32), "c": np.zeros((0, 2), np.uint8)}
    pg.save(path := tmp_path / "arrays", arrays)
    assert contents(load_file(path)) == contents(arrays)
    for damaged in flipped_bits(path.read_bytes()):
        path.write_bytes(damaged)
        try:
            loaded = pg.load(path)
        except pg.FileError:
            continue
        assert contents(loaded) == contents(arrays)


def flip_last_bit(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))


def test_a_damaged_trainer_file_is_refused(tmp_path, on_cpu):
    flip_last_bit(path := Path(shutil.copy(DATA / "trainer2.safetensors", tmp_path)))
    with pytest.raises(pg.FileError, match="checksum"):
        made_trainer().load(path)


def test_a_model_folder_with_damaged_weights_is_refused(tmp_path, on_cpu):
    model, _ = pg.models.load(DATA / "model1")
    save_model(tmp_path, model.config, {name: x.numpy() for name, x in model.state_dict().items()})
    pg.testing.assert_close(pg.models.load(tmp_path)[0].state_dict(), model.state_dict(), rtol=0, atol=0)
    flip_last_bit(tmp_path / "model.safetensors")
    with pytest.raises(pg.FileError, match="model.safetensors is damaged"):
        pg.models.load(tmp_path)


def test_equal_arrays_make_equal_files(tmp_path):
    for number in range(12):
        pg.save(tmp_path / str(number), {'\u00e9 "\x01\x7f\\': np.ones(3, np.float32)})
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
