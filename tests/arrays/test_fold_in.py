"""`random.fold_in`, against Threefry's published vectors."""

import pytest

import parigrad as pg

pytestmark = pytest.mark.usefixtures("natively")


def test_it_is_the_encryption_of_the_number():
    assert pg.random.fold_in(pg.random.key(0), 0).tolist() == [0x6B200159, 0x99BA4EFE]
    assert pg.random.fold_in(pg.random.key(-1), -1).tolist() == [0x1CB996FC, 0xBB002BE7]
    key = pg.random.key(0x13198A2E03707344)
    assert pg.random.fold_in(key, 0x243F6A8885A308D3).tolist() == [0xC4923A9C, 0x483DF7A0]


def test_arrays_compile_and_vmap_give_the_same_keys():
    key, numbers = pg.random.key(3), pg.arange(-2, 4).astype(pg.int32)
    wanted = [pg.random.fold_in(key, n).tolist() for n in range(-2, 4)]
    compiled = pg.compile(pg.random.fold_in)
    assert len({*map(tuple, wanted)}) == 6
    assert [compiled(key, n).tolist() for n in range(-2, 4)] == wanted
    assert compiled(key, numbers).tolist() == pg.vmap(pg.random.fold_in, (None, 0))(key, numbers).tolist() == wanted


def test_a_float_or_a_bad_key_is_refused():
    with pytest.raises(pg.DTypeError, match="Give an integer"):
        pg.random.fold_in(pg.random.key(0), 1.5)
    with pytest.raises(pg.ArgumentError, match="a key is uint32"):
        pg.random.fold_in(0, 1)
