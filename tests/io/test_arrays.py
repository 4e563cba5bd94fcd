"""Saving and loading arrays."""

import json
import os
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import parigrad as pg
from parigrad.core.dtypes import ALL_DTYPES
from parigrad.io.safetensors import read_safetensors


def test_every_dtype_and_shape_comes_back_with_its_bits(tmp_path, device):
    grid = np.arange(6).reshape(2, 3)
    values = {dtype.name: grid.astype(dtype) for dtype in ALL_DTYPES if dtype is not pg.complex128}
    values |= {"scalar": np.array(-0.0), "empty": np.zeros((0, 4)), "odd": np.array([np.nan, np.inf], pg.bfloat16)}
    path = tmp_path / "new" / "arrays.safetensors"
    pg.save(path, {name: pg.asarray(x) for name, x in values.items()} | {"lazy": pg.asarray(grid).T, "strided": grid.T})
    loaded = pg.load(path)
    for name, expected in (values | {"lazy": grid.T, "strided": grid.T}).items():
        actual = loaded.pop(name)
        assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, device)
        assert actual.numpy().tobytes() == expected.tobytes()
    assert not loaded


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_loads_in_any_order_of_axes_and_bytes(tmp_path, write):
    grid = np.arange(6).reshape(2, 3)
    write(tmp_path / "a.npz", fortran=np.asfortranarray(grid), big=grid.astype(">i4"))
    loaded = {name: x.tolist() for name, x in pg.load(tmp_path / "a.npz", "cpu").items()}
    assert loaded == {"fortran": grid.tolist(), "big": grid.tolist()}


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(pg.FileError, match="never loaded"):
        pg.load(tmp_path / "a.npz")


def safetensors_bytes(dtype, size, present):
    header = json.dumps({"x": {"dtype": dtype, "shape": [4], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(present)


BAD_FILES = {
    "empty": (b"", "truncated: it holds only 0"),
    "truncated": (safetensors_bytes("F32", 16, 7), "truncated: its header claims"),
    "huge-header": (struct.pack("<Q", 2**60) + b"{}", "truncated or corrupt"),
    "unknown-dtype": (safetensors_bytes("F8_E8M0", 4, 4), "F8_E8M0"),
    "broken-zip": (b"PK\x03\x04" + bytes(9), "not a whole .npz"),
    "gguf": (b"GGUF\3\0\0\0", "truncated"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "missing": (None, "cannot read"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name):
    contents, cause = BAD_FILES[name]
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(pg.FileError, match=cause) as caught:
        pg.load(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)


def test_what_the_safetensors_package_wrote_is_read_as_it_reads_it(tmp_path):
    grid = np.arange(6).reshape(2, 3)
    dtypes = [dtype for dtype in ALL_DTYPES if dtype.isbuiltin == 1 and dtype is not pg.complex128]
    save_file({dtype.name: grid.astype(dtype) for dtype in dtypes}, tmp_path / "a")
    ours, theirs = pg.load(tmp_path / "a", "cpu"), load_file(tmp_path / "a")
    assert len(ours) == 13
    for name, expected in theirs.items():
        np.testing.assert_array_equal(ours[name].numpy(), expected, strict=True)


def test_a_save_during_a_read_does_not_mix_two_files(tmp_path):
    pg.save(tmp_path / "a", {"x": np.zeros(9999), "y": np.zeros(9999)})
    tensors = read_safetensors(tmp_path / "a")
    next(tensors)
    pg.save(tmp_path / "a", {"x": np.ones(9999), "y": np.ones(9999)})
    assert not next(tensors)[1].any()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    pg.save(tmp_path / "a", {"x": pg.ones(2)})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(pg.FileError, match="No space left"):
        pg.save(tmp_path / "a", {"x": pg.zeros(2)})
    assert (os.listdir(tmp_path), pg.load(tmp_path / "a")["x"].tolist()) == (["a"], [1, 1])


def test_a_saved_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").touch()
    pg.save(tmp_path / "a", {"x": pg.ones(2)})
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize(
    ("name", "arrays", "cure"),
    [
        ("a", [1.0], "state_dict"),
        ("a", {"outer": {"inner": 1.0}}, "Flatten"),
        ("a", {1: 1.0}, "Use a string"),
        ("a", {"z": np.zeros(2, np.complex128)}, "Cast it to complex64"),
        ("a.npz", {}, ".safetensors"),
        ("a", "model.safetensors", "path first"),
        ("", {}, "name of a file"),
    ],
)
def test_a_bad_save_gives_the_cure_and_writes_nothing(tmp_path, name, arrays, cure):
    with pytest.raises(pg.Error, match=cure):
        pg.save(tmp_path / name, arrays)
    assert not os.listdir(tmp_path)
