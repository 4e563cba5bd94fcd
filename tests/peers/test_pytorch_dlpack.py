"""DLPack with PyTorch, on the cpu and on cuda."""

import gc

import numpy as np
import pytest
import torch

import parigrad as pg

NAMES = [
    "bool", "uint8", "int64", "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64", "complex64",
    "complex128",
]  # fmt: skip
LONG_WAIT = 200_000_000  # Clock cycles, so that the other library would overtake a stream that it did not wait for.


@pytest.fixture
def shared(device):
    if device == "webgpu" or (device == "cuda" and not torch.cuda.is_available()):
        pytest.skip(f"this PyTorch cannot use {device}")
    return device


@pytest.fixture
def cuda(shared):
    if shared != "cuda":
        pytest.skip("only cuda has streams")


@pytest.mark.parametrize("name", NAMES)
def test_memory_is_shared_both_ways(name, shared):
    source = torch.arange(6, device=shared).reshape(2, 3).to(getattr(torch, name))
    x = pg.from_dlpack(source, copy=False)
    assert (x.dtype, x.device, x.tolist()) == (getattr(pg, name), shared, source.tolist())
    for back in (torch.from_dlpack(x), torch.from_dlpack(x.__dlpack__())):
        assert (back.dtype, back.shape, back.data_ptr()) == (source.dtype, source.shape, source.data_ptr())


def test_lazy_results_are_exported_and_outlive_their_array(shared):
    tensor = torch.from_dlpack(pg.arange(1000.0) * 2)
    gc.collect()
    pg.eval(pg.arange(1000.0) * 3)
    assert tensor.tolist() == list(range(0, 2000, 2))
    assert torch.from_dlpack(pg.zeros((0, 2))).shape == (0, 2)


def test_views_at_any_offset_and_stride_compute_correctly(shared):
    source = torch.arange(66 * 64, dtype=torch.float32, device=shared).reshape(66, 64) % 7
    for view in (
        source.flatten()[1:4097].view(64, 64),
        source.flatten()[4:4100].view(64, 64),
        source[1:65].T,
        source[2:, 1:2].expand(64, 64),
    ):
        x = pg.from_dlpack(view)
        assert (x @ x + x).tolist() == (view @ view + view).tolist()


def test_copies_share_nothing(shared):
    source = torch.ones(3, device=shared)
    x, on_cpu = pg.from_dlpack(source, copy=True), pg.from_dlpack(source, device="cpu", copy=True)
    source += 1
    torch.from_dlpack(x.__dlpack__(max_version=(1, 0), copy=True)).add_(1)
    assert x.tolist() == on_cpu.tolist() == np.from_dlpack(x, device="cpu").tolist() == [1, 1, 1]


def test_compiled_update_leaves_the_tensor_alone(shared):
    @pg.compile
    def increment(x):
        x += 1

    increment(x := pg.from_dlpack(source := torch.ones(3, device=shared)))
    assert (x.tolist(), source.tolist()) == ([2, 2, 2], [1, 1, 1])


def test_import_waits_for_the_producers_stream(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2):  # Nothing is compiled the second time.
            source = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(LONG_WAIT)
            source += value
            assert pg.from_dlpack(source).sum().item() == 1000 * value


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_work_on_a_tensor_takes_the_values_of_its_moment(shared, size):
    source = torch.zeros(size, device=shared)
    x, sums = pg.from_dlpack(source), []
    for value in range(3):
        if shared == "cuda":
            torch.cuda._sleep(LONG_WAIT)
        source.fill_(value)
        sums += [x.sum(), x[: size // 2].sum() * 2]
    source.fill_(-1)
    assert [total.item() for total in sums] == [0, 0, size, size, 2 * size, 2 * size]


@pytest.mark.parametrize("leave", [torch.from_dlpack, torch.as_tensor])
def test_a_differentiated_value_cannot_become_a_tensor(shared, leave):
    with pytest.raises(pg.TraceError, match=r"test_pytorch_dlpack.py:\d+ hands an array"):
        pg.grad(lambda x: x.sum() + leave(x).sum().item())(pg.ones(2))


def test_exported_memory_is_not_reused_under_the_consumer(cuda):
    x = pg.asarray(np.ones(1000, np.float32))
    for _ in range(2):
        tensor = torch.from_dlpack(x * 2)
        torch.cuda._sleep(LONG_WAIT)
        total = tensor.sum()
        del tensor
        pg.eval(x * 3)
        assert total.item() == 2000


def test_asarray_takes_a_snapshot_of_a_tensor_that_numpy_refuses():
    tensor = torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16)
    whole, turned = pg.asarray(tensor), pg.asarray(tensor.T, dtype=pg.float32)
    traced = pg.compile(lambda x: x + pg.asarray(tensor))(whole)
    tensor += 1
    assert (whole.dtype, whole.tolist(), turned.tolist()) == (pg.bfloat16, [[1.5, 2], [3, 4]], [[1.5, 3], [2, 4]])
    assert traced.tolist() == [[3, 4], [6, 8]]


@pytest.mark.parametrize("convert", [pg.asarray, pg.from_dlpack])
def test_a_tensor_that_needs_gradients_is_refused_with_the_cure(convert):
    with pytest.raises(pg.Error, match="detach"):
        convert(torch.ones(2, requires_grad=True))
