"""JSON, tables and compressed shards give their documents' text, named or in a folder."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import read, stored

import parigrad as pg
from parigrad.cli.main import main
from parigrad.data import formats, tables

TEXTS = ["Grüße, 世界 🌍; a | b", 'She said "no",\n\tand left.\n', '"Quoted," it began', "NA", "007", "last"]
README = b"# A data set\n" * 400
SOURCE = {f"module_{n}.py": f"def f{n}(x):\n    return x + {n}\n".encode() for n in range(3)}
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joined(texts):
    return "".join(text + "\n\n" for text in texts).encode()


def delimited(rows, **options):
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue().encode()


def of_table(table, kind):
    file = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, file, row_group_size=4, write_page_checksum=True)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
    return file.getvalue()


def shard(kind, texts=TEXTS, field="text"):
    records = [{"id": n, field: text, "note": "other words"} for n, text in enumerate(texts)]
    rows = [list(records[0]), *(record.values() for record in records)]
    makers = {
        "lines": lambda: "".join(json.dumps(x) + "\n" for x in records).encode(),
        "array": lambda: json.dumps(records).encode(),
        "indented array": lambda: json.dumps(records, indent=2).encode(),
        "indented objects": lambda: "\n".join(json.dumps(x, indent=2) for x in records).encode(),
        "strings": lambda: json.dumps(texts).encode(),
        "commas": lambda: delimited(rows),
        "semicolons": lambda: "sep=;\n".encode("utf-8-sig") + delimited(rows, delimiter=";"),
        "titled": lambda: delimited([["My notes", "", ""], [], ["id", f" {field.title()}", ""], *rows[1:], ["", ""]]),
        "tabs": lambda: delimited(rows, delimiter="\t").decode().encode("utf-16"),
    }
    return makers[kind]() if kind in makers else of_table(pa.Table.from_pylist(records), kind)


def folder_of(files, folder="data"):
    for name, data in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return Path(folder)


def packed(name, data):
    return next((pack for ending, pack in PACKERS.items() if ending and name.lower().endswith(ending)), bytes)(data)


SHARDS = [
    *(("lines", name) for name in ("a.json", "a.JSON.GZ", "a.jsonl.zst", "a.json.bz2", "a.ndjson.xz", "a.jsonl.lz4")),
    *((kind, "a.json") for kind in ("array", "indented array", "indented objects", "strings")),
    ("array", "a.json.zst"),
    *((kind, "a.csv") for kind in ("commas", "semicolons", "titled")),
    ("commas", "a.CSV.gz"),
    ("tabs", "a.tsv.zst"),
    *(("parquet", name) for name in ("a.parquet", "a.snappy.PARQUET", "a.parquet.gzip")),
    ("feather", "a.feather"),
    ("stream", "a.arrow"),
]


@pytest.mark.parametrize(("kind", "name"), [*SHARDS, ("lines", "part-01"), ("lines", "a.1.zst"), ("parquet", "00_0")])
@pytest.mark.parametrize("field", [None, "body"])
def test_each_format_gives_its_documents_named_or_beside_a_longer_readme(kind, name, field):
    folder = folder_of({"README.md": README, f"train/{name}": packed(name, shard(kind, field=field or "text"))})
    assert read(folder / "train" / name, field=field) == joined(TEXTS)
    assert read(folder, field=field) == README + b"\n\n" + joined(TEXTS)


@pytest.mark.parametrize(("kind", "name"), [x for x in SHARDS if x[0] != "strings"])
def test_shards_without_the_field_stop_the_run_and_are_named(kind, name):
    folder = folder_of({"README.md": README, "LICENSE": README, name: packed(name, shard(kind, field="body"))})
    for path in (folder, folder / name):
        with pytest.raises(pg.FileError, match=rf"(?i){name}.* 'text', only \['id', ' ?body'.*--text-field"):
            read(path)


@pytest.mark.parametrize(("kind", "name"), [x for x in SHARDS if x[0] not in ("commas", "semicolons", "titled")])
def test_one_truncated_shard_among_whole_ones_stops_the_run(kind, name):
    data = packed(name, shard(kind))
    with pytest.raises(pg.FileError, match=f"3{name}.* (is damaged|is not whole JSON|is not one JSON)"):
        read(folder_of({f"1{name}": data, f"2{name}": data, f"3{name}": data[:-21], "README.md": README}))


@pytest.mark.parametrize("ending", PACKERS)
def test_compressed_text_is_read_through_all_its_parts(ending):
    folder = folder_of({f"a.txt{ending}": PACKERS[ending](b"one\r\n") + PACKERS[ending](b"two")})
    assert read(folder) == read(folder / f"a.txt{ending}") == b"one\ntwo"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.tar": bytes(999), "b.tar": bytes(999), "get.sh": b"ls"}, r"mostly data.*a\.tar.*2 files.*b\.tar"),
        ({"a.parquet": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"a.parquet": shard("parquet", [1, 2])}, "holds int64, not strings"),
        ({"a.parquet": shard("parquet", field="body"), **SOURCE}, "has no column 'text'"),
        ({"a.jsonl": shard("lines", TEXTS * 4000, "body"), **SOURCE}, "has no field 'text'"),
        ({"a.parquet": shard("parquet").replace(b"and left", b"and loft", 1)}, "damaged Parquet"),
        (
            {"a.jsonl": shard("lines"), "b.jsonl": shard("lines"), "c.jsonl.zst": bytes(99)},
            r"c\.jsonl\.zst is not text",
        ),
        ({"a.json": shard("array", field="body"), "b.csv": shard("commas", field="body")}, "mostly data"),
        ({"a.parquet.gz": gzip.compress(shard("parquet"))}, "Unpack it first"),
        ({"a.json": b'[{"text": "a"}, {"id": 1}]'}, "record 2 has no field 'text'"),
        ({"a.json": b'[\n{"text": "caf\xe9"}]'}, "line 2 is not UTF-8"),
        ({"a.csv": b"id,text\n1,caf\xe9\n"}, "is not UTF-8"),
        ({"a.csv": b"id,text\n1,a\n2,b, c\n"}, "3 cells in row 3, and 2 in its header"),
        ({"a.csv": b'id,text\n1,"a\nb"\n2,"Hello" he said\n'}, "line 4 has text after a closing quote"),
        ({"a.csv": b'id,text\n1,"he said \\"hi\\" then"\n'}, "line 2 has text after a closing quote"),
        ({"a.csv": b'id,text\n1,a\n2,"cut\n3,short\n'}, "row 3 opens a quote that never closes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_of_bad_shards_is_an_error_and_never_its_readme_alone(files, message):
    with pytest.raises(pg.FileError, match=message):
        read(folder_of(files | {"README.md": README}))


PROSE = [f"Story {n} says that the cat sat on the mat,\nand then it left." for n in range(40)]
NOISE = np.random.default_rng(0).bytes(9000)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 123456\n"
CARD = {"README.md": README, "load.py": b"import os\n" * 20, "config.json": b'{"rows": 40}', "_SUCCESS": b""}
UNREADABLE = {
    **{f"train.{ending}": NOISE for ending in ("zip", "tar", "pt", "msgpack", "pdf", "npy")},
    "train.tar.gz": gzip.compress(NOISE),
    "pointer.parquet": POINTER,
    "pointer.txt": POINTER,
    "ids.parquet": of_table(pa.table({"ids": range(999)}), "parquet"),
    "other.jsonl": shard("lines", PROSE, "body"),
    "other.jl": shard("lines", PROSE, "body"),
    "part-00000": shard("lines", PROSE, "body"),
    "part-00000.gz": gzip.compress(shard("lines", PROSE * 20, "body")),
    "other.csv": shard("commas", PROSE, "body"),
    "other.json": shard("indented array", ["昨天晚上我们去了公园"] * 40, "body"),
    "wrapped.json": b'{"version": 1, "data": %s}' % shard("array", PROSE),
    "truncated.json": shard("array", PROSE)[:-30],
    "ragged.csv": shard("commas", PROSE) + b"1,a,b,c\n",
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_run_never_trains_on_only_what_describes_or_loads_the_data(name):
    folder = folder_of(CARD | {name: UNREADABLE[name]})
    with pytest.raises(pg.FileError, match=name):
        read(folder)
    assert read(folder / "README.md", folder / "load.py") == README + CARD["load.py"]


@pytest.mark.skipif(os.name == "nt", reason="Windows lets few users make links")
def test_links_that_are_not_followed_stop_a_data_set_and_not_a_project():
    shards = folder_of({"a.parquet": shard("parquet")}, "elsewhere").resolve()
    linked, broken, project = folder_of(CARD, "linked"), folder_of(CARD, "broken"), folder_of(SOURCE, "project")
    for folder in (linked, project):
        (folder / "train").symlink_to(shards)
    for folder in (broken, project):
        (folder / "a.parquet").symlink_to("nowhere")
    with pytest.raises(pg.FileError, match="train is a link to a folder, which is read only if you name it too"):
        read(linked)
    assert read(linked, linked / "train").endswith(joined(TEXTS))
    with pytest.raises(pg.FileError, match="a.parquet is a link to .*nowhere, which is missing"):
        read(broken)
    assert (read(project), stored(project).tally.other_records) == (b"".join(SOURCE.values()), 2)


def test_a_few_small_shards_with_the_field_do_not_hide_large_ones_without():
    files = {f"eval{n}.jsonl": shard("lines") for n in range(3)} | {"train.jsonl": shard("lines", PROSE, "body")}
    with pytest.raises(pg.FileError, match="mostly data.*train.jsonl"):
        read(folder_of(files))


def test_the_bookkeeping_of_a_saved_data_set_is_left_out():
    about = {"dataset_dict.json": b'{"splits": ["a"]}', "a/state.json": b"{}", "a/dataset_info.json": b'{"rows": 6}'}
    assert read(folder_of(about | {"a/data.arrow": shard("stream")})) == joined(TEXTS)


LOCK = json.dumps({f"package-{n}": {"version": "1.0.0"} for n in range(300)}, indent=2).encode()
PROJECTS = {
    "settings": ({"a.js": b"f()\n", "package.json": LOCK, "package-lock.json": LOCK, "tsconfig.json": LOCK}, {}),
    "one script": ({"README.md": README, "main.py": b"f()\n", "lock.json": LOCK, "x.csv": b"x,y\n1,2\n" * 999}, {}),
    "a logo": ({"README.md": README, "main.py": b"f()\n"}, {"logo.png": NOISE}),
    "a fixture": (SOURCE, {"fixture.parquet": UNREADABLE["ids.parquet"], "release.zip": NOISE}),
    "arrays": ({"a.txt": b"words"}, {"v.npy": NOISE, "w.npy": NOISE}),
    "a diary": (SOURCE | {"2024.01.05": b'{"text": "a line of JSON"}\nand one that is not\n'}, {}),
}


@pytest.mark.parametrize("name", PROJECTS)
def test_data_that_outweighs_a_project_and_holds_no_records_of_prose_stops_nothing(name):
    learned, skipped = PROJECTS[name]
    assert read(folder_of(learned | skipped)) == b"".join(learned[x] for x in sorted(learned))


STRAYS = {
    "package.json": b'{\n  "name": "x"\n}\n',
    "lock.json": json.dumps({str(n): n for n in range(9000)}).encode(),
    "tsconfig.json": b'{\n  // A comment\n  "strict": true,\n}\n',
    "words.json": b'["a", "b"]',
    "cases.json": b'[{"text": "%s"}, {"id": 1}]' % (b"a" * 9000),
    "message.json": json.dumps({"text": "Hello there", "title": "A greeting"}, indent=1).encode(),
    "labels.json": json.dumps([{"text": "OK", "help": "It closes the box, and keeps what you typed."}] * 9).encode(),
    "empty.json": b"",
    "points.csv": b"x,y\n" + b"1,2\n" * 9000,
    "ragged.csv": b"id,text\n1,a,b\n",
    "types.tsv": b"name\ttype\ntitle\ttext\n",
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_stray_among_source_files_is_plain_text_and_stops_nothing(name):
    files = SOURCE | {name: STRAYS[name]}
    expected, folder = b"".join(files[name] for name in sorted(files)), folder_of(files)
    assert read(folder) == read(*sorted(folder.iterdir())) == expected
    assert stored(folder).tally.markup == 1


def test_strays_that_hold_documents_give_them_and_other_data_is_skipped_with_its_reason(capsys, whole_sample):
    source = {f"{n}.py": README for n in range(6)}
    strays = {"a.json": shard("array"), "b.parquet": shard("parquet"), "c.parquet": shard("parquet", field="body")}
    folder = folder_of(source | strays | {"d.txt.xz": lzma.compress(README)[:-9], "weights.npy": bytes(10**5)})
    assert read(folder) == README * 6 + b"\n\n" + joined(TEXTS * 2)
    assert main(["train", "data", "--steps", "1", "--layers", "1", "--width", "8", "--device", "cpu"]) == 0
    assert "skipped 2 data files: data/c.parquet" in capsys.readouterr().out.replace("\\", "/")


def test_what_describes_shards_stops_nothing():
    about = {"info.json": b'{"rows": 6,}', "original.zip": bytes(10**5), "log.jsonl": b'{"step": 1}'}
    folder = folder_of(about | {f"train/{n}.jsonl": shard("lines") for n in range(4)})
    assert read(folder) == about["info.json"] + b"\n\n" + joined(TEXTS * 4)
    folder = folder_of({"info.json": b'{"rows": 6}', "1.json": shard("array"), "2.json": shard("lines")}, "other")
    assert (read(folder), stored(folder).tally.other_records) == (joined(TEXTS * 2), 1)


@pytest.mark.parametrize(("kind", "name"), [("parquet", "a.parquet"), ("commas", "a.csv"), ("lines", "a.jsonl.zst")])
def test_without_pyarrow_shards_give_the_cure_and_strays_stop_nothing(monkeypatch, kind, name):
    files, source = {name: packed(name, shard(kind))}, {f"{n}.py": README for n in range(3)}
    shards, project = folder_of(files | {"README.md": README}), folder_of(files | source, "project")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyarrow", None)
        for path in (shards, shards / name):
            with pytest.raises(pg.StateError, match=rf'{name} is .* pip install "parigrad\[data\]"'):
                read(path)
        assert read(project) == README * 3 and "parigrad[data]" in stored(project).tally.why_other_records
    assert read(project) == README * 3 + b"\n\n" + joined(TEXTS)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())])
@pytest.mark.parametrize("name", ["parquet", "stream"])
def test_any_column_of_strings_is_read_without_its_nulls(name, kind):
    table = pa.table({"meta": [{"text": "no"}] * 8, "text": pa.array([None, "", *TEXTS], kind)})
    assert read(folder_of({"a.parquet" if name == "parquet" else "a.arrow": of_table(table, name)})) == joined(TEXTS)


@pytest.mark.parametrize("columns", [["text"], ["text", "id"], ["id", "text"]], ids=str)
def test_rows_of_csv_may_span_any_blocks(monkeypatch, columns):
    monkeypatch.setattr(tables, "_BLOCK", 40)
    rng = np.random.default_rng(0)
    texts = ["a" + "".join(rng.choice(list('ab ",\né\\'), size)) for size in rng.integers(200, size=60)]
    rows = [columns, *([text if name == "text" else '5"\n' for name in columns] for text in texts)]
    assert read(folder_of({"a.csv": delimited(rows).rstrip()})) == joined(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said', '"And one that never ends', "last"],
        ['"Stop there, he said', "plain", 'the screen is 5"', "last"],
        ['a 5" screen', '"Quoted whole"'],
        [*["plain"] * 3000, '"Hello," she said'],
    ],
    ids=["broken", "paired", "within", "late"],
)
def test_tsv_without_quoting_keeps_its_quotation_marks(monkeypatch, texts):
    monkeypatch.setattr(tables, "_BLOCK", 999)
    assert read(folder_of({"a.tsv": "".join(f"1\t{x}\n" for x in ["text", *texts]).encode()})) == joined(texts)


def test_rows_may_have_the_spaces_that_their_header_has():
    assert read(folder_of({"a.csv": b'id, text\n1, "a, ""b"",\n c"\n2, d e\n'})) == joined(['a, "b",\n c', "d e"])
    assert read(folder_of({"a.csv": b'"a, b",text\n1, c\n'})) == joined([" c"])


def test_json_past_the_limit_is_an_error_unless_it_is_lines(monkeypatch):
    monkeypatch.setattr(formats, "MAX_JSON_FILE", 100)
    assert read(folder_of({"a.json": shard("lines")})) == joined(TEXTS)
    with pytest.raises(pg.FileError, match="over 100 characters.*Convert it to JSON lines"):
        read(folder_of({"a.json": shard("array")}))


def test_a_txt_file_keeps_its_markup_and_a_field_that_nothing_has_is_an_error():
    assert read(folder_of({"a.txt": shard("lines")})) == shard("lines")
    with pytest.raises(pg.ArgumentError, match="--text-field is for"):
        read(folder_of(SOURCE | {"package.json": STRAYS["package.json"]}, "project"), field="body")
