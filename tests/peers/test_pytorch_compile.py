"""PyTorch's tensors and generator, as a compiled function's arguments and state."""

import pytest
import torch

import parigrad as pg
from parigrad import nn

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_is_an_array_argument(dtype, traces):
    f, buffer = pg.compile(lambda x: pg.sum(x)), torch.zeros(4, dtype=dtype)
    assert [f(buffer.fill_(n)).item() for n in range(3)] == [0, 4, 8]
    assert [f(torch.full((4,), n, dtype=dtype)).item() for n in range(10)] == list(range(0, 40, 4))
    assert len(traces) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_the_function_changes_in_place_changes(dtype):
    f, tensor = pg.compile(lambda x: x.__iadd__(1).sum()), torch.zeros(2, dtype=dtype)
    assert [f(tensor).item() for _ in range(3)] == [2, 4, 6]
    assert tensor.tolist() == [3, 3]


def test_a_tensor_that_the_function_closes_over_is_read_at_each_call():
    buffer = torch.zeros(4)
    f = pg.compile(lambda x: x * pg.asarray(buffer).sum())
    assert [(buffer.fill_(n), f(pg.ones(())).item())[1] for n in range(3)] == [0, 4, 8]


def test_draws_from_its_generator_differ_between_calls():
    f = pg.compile(lambda x: x * torch.rand(()).item())
    torch.manual_seed(0)
    expected = [torch.rand(()).item() for _ in range(3)]
    torch.manual_seed(0)
    assert [f(pg.ones(())).item() for _ in range(3)] == expected


def test_a_trainer_takes_tensors(traces):
    model = nn.Linear(1, 1, bias=False)
    trainer, batch = pg.Trainer(model, lambda model, x: model(x).sum() * 0 + x.sum()), torch.zeros(2, 1)
    assert [trainer.step(batch.fill_(n)).loss for n in range(3)] == [0, 2, 4]
    assert len(traces) == 1


@pytest.mark.parametrize("use", [lambda x: x.transpose(0, 1), lambda x: x.std(), lambda x: x.float().numpy()])
def test_a_tensors_own_methods_keep_their_meaning(use):
    f, tensor = pg.compile(lambda x: pg.asarray(use(x)) * 2), torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    for _ in range(3):
        assert f(tensor.mul_(2)).tolist() == (use(tensor) * 2).tolist()
