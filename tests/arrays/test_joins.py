"""Lists of arrays whose number and lengths change are joined without a new kernel."""

import numpy as np
import pytest

import parigrad as pg
from parigrad.backends import backend_for
from parigrad.nn import functional as F


def ragged(count, dtype=np.float32):
    generator = np.random.default_rng(count)
    return [(9 * generator.standard_normal((n, 3))).astype(dtype) for n in generator.integers(0, 6, count)]


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_lists_of_any_length_compile_nothing(dtype, device):
    copies = backend_for(pg.ones(()).device).copies_parts
    before = pg.stats().kernels_launched
    for count in (9, 17, 300) if copies else (9,):
        arrays = list(map(pg.asarray, values := ragged(count, dtype)))
        np.testing.assert_array_equal(pg.concat(arrays).numpy(), np.concatenate(values), strict=True)
        padded = [F.pad(x, (0, 0, 0, 5 - len(x)), value=1) for x in arrays]
        expected = np.stack([np.pad(x, ((0, 5 - len(x)), (0, 0)), constant_values=1) for x in values])
        for join in (pg.stack, pg.asarray):
            np.testing.assert_array_equal(join(padded).numpy(), expected, strict=True)
    assert not copies or pg.stats().kernels_launched == before


def test_parts_that_are_no_plain_copies_are_joined_too(device):
    arrays = list(map(pg.asarray, values := list(np.arange(72, dtype=np.float32).reshape(12, 2, 3))))
    for change in (lambda x: x.T, lambda x: x + 1, lambda x: np.broadcast_to(x, (2, 2, 3)), lambda x: x[:, 1:]):
        np.testing.assert_array_equal(pg.stack(list(map(change, arrays))), np.stack(list(map(change, values))))
    np.testing.assert_array_equal(pg.stack(arrays, 1), np.stack(values, 1))
    gradients = pg.grad(lambda arrays: pg.square(pg.stack(arrays)).sum())(arrays)
    np.testing.assert_array_equal(pg.stack(gradients), 2 * np.stack(values))
    compiled = pg.compile(lambda: pg.stack(arrays))
    compiled()
    arrays[3][0] = values[3][0] = -1
    np.testing.assert_array_equal(compiled(), np.stack(values))


def test_a_part_that_a_bad_index_made_invalid_spoils_the_whole(device):
    pg.async_eval(bad := pg.ones((4, 2))[pg.asarray([9])])
    with pytest.raises(IndexError):
        pg.concat([pg.asarray(np.ones((1, 2), np.float32))] * 10 + [bad]).numpy()
