"""`pg.load` of GGUF files that the `gguf` package wrote, whole and damaged."""

import struct

import gguf
import numpy as np
import pytest
from gguf_files import FORMATS, random_blocks, write

import parigrad as pg

VALUES = np.arange(-12, 12).reshape(2, 3, 4) / 8


@pytest.fixture
def path(tmp_path):
    tensors = {"first": VALUES.astype(np.float32), "other": (random_blocks(2, 32, "q4_0"), "q4_0")}
    return write(tmp_path / "model.gguf", "llama", {"words": ["a", "b"], "nested": [[1], [2, 3]]}, tensors)


@pytest.mark.sampled(0.3)
@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_type_keeps_its_bytes(alignment, tmp_path, device):
    plain = {name: VALUES.astype(name) for name in ("float32", "float16", "float64", "int8", "int16", "int32", "int64")}
    packed = {format: (random_blocks(3, 512, format), format) for format in FORMATS}
    narrow = {"bfloat16": (VALUES.astype(pg.bfloat16).view(np.uint8), "bf16")}
    path = write(tmp_path / "arrays", "any", {"general.alignment": alignment}, packed | plain | narrow)
    loaded = pg.load(path, device)
    assert list(loaded) == [*packed, *plain, *narrow]
    for name, values in (plain | {"bfloat16": VALUES.astype(pg.bfloat16)}).items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), values, strict=True)
    for format, (blocks, _) in packed.items():
        assert (loaded[format].format, loaded[format].shape, loaded[format].device) == (format, (3, 512), device)
        np.testing.assert_array_equal(loaded[format].data, blocks)


def test_a_type_that_we_lack_is_called_what_the_package_calls_it(path):
    whole, known = path.read_bytes(), {*FORMATS, "f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64"}
    place = whole.index(b"other") + 25
    names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType if kind.name.lower() not in known}
    for number, name in (names | {999: "999"}).items():
        path.write_bytes(whole[:place] + struct.pack("<I", number) + whole[place + 4 :])
        with pytest.raises(pg.FileError, match=f"has the type {name}, which is not supported"):
            pg.load(path)


def test_a_file_cut_at_any_byte_is_refused(path):
    whole = path.read_bytes()
    for length in range(len(whole) - 28):  # The rest is padding.
        path.write_bytes(whole[:length])
        with pytest.raises(pg.FileError, match="model.gguf is truncated or corrupt"):
            pg.load(path)


def test_any_damaged_byte_of_the_header_gives_arrays_or_a_clear_error(path):
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole) - 160):
        for byte in (0, 9, 255):
            path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            try:
                pg.load(path, "cpu")
            except pg.FileError as error:
                assert "model.gguf" in str(error)
                refused += 1
    assert refused > len(whole) // 2


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"<htm", "not a GGUF file"),
        (b"", 0, b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF", 0, struct.pack("<I", 1), "has version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims 1152921504606846976 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 5000), "claims 5000 keys"),
        (b"words", 8, struct.pack("<Q", 2**40), "claims 1099511627776 items"),
        (b"words", 0, struct.pack("<I", 77), "unknown type 77"),
        (b"first", 0, struct.pack("<I", 9), "'first' has 9 axes"),
        (b"first", 4, struct.pack("<QQ", 0, 2**63), "'first' claims the shape"),
        (b"first", 4, struct.pack("<Q", 5), "'other' starts inside another tensor"),
        (b"first", 48, b"first", "'first' twice"),
        (b"other", 4, struct.pack("<Q", 33), "not whole Q4_0 blocks"),
        (b"other", 12, struct.pack("<Q", 999), "'other' ends at byte"),
        (b"other", 20, struct.pack("<I", 11), "'other' in .* has the type Q3_K, which is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named_with_its_cause(after, skip, new, message, path):
    whole = path.read_bytes()
    place = whole.index(after) + len(after) + skip
    path.write_bytes(whole[:place] + new + whole[place + len(new) :])
    with pytest.raises(pg.FileError, match=message) as caught:
        pg.load(path)
    assert str(path) in str(caught.value)
