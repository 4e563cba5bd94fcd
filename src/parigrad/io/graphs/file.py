"""The graph file: safetensors, with the nodes as JSON in its metadata. docs/graphs.md specifies it."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from parigrad.core.dtypes import ALL_DTYPES, bool_
from parigrad.core.errors import ArgumentError, FileError
from parigrad.graph.node import ArrayType
from parigrad.io.checksums import bytes_of
from parigrad.io.graphs.description import Description, NodeEntry, require
from parigrad.io.graphs.formulas import Formula, SizeCondition, decoded_formula, is_integer
from parigrad.io.graphs.verify import verify
from parigrad.io.graphs.version1 import upgraded
from parigrad.io.safetensors import read_header, read_safetensors, write_safetensors

VERSION = 2
_VERSION_KEY, _GRAPH_KEY, _DIGEST_KEY = "parigrad.graph.version", "parigrad.graph", "parigrad.graph.sha256"
_FIELDS = {"op", "inputs", "dtype", "shape", "attrs", "exact"}
_DTYPES = {dtype.name: dtype for dtype in ALL_DTYPES}


def write_graph(path: Path, description: Description) -> None:
    document = {
        "name": description.name,
        "nodes": [_encoded(entry) for entry in description.entries],
        "outputs": description.outputs,
        "crc32": _checksums(description.arrays),
    }
    if description.sizes:
        conditions = [
            {name: x for name, x in c._asdict().items() if x not in (None, ())} for c in description.conditions
        ]
        document |= {"sizes": dict(description.sizes), "conditions": conditions}
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, default=_encoded_formula)
    metadata = {_VERSION_KEY: str(VERSION), _GRAPH_KEY: text}
    write_safetensors(path, description.arrays, metadata | {_DIGEST_KEY: _digest(metadata)}, adds_checksums=False)


def _encoded_formula(formula: Formula) -> dict[str, Any]:
    return {"formula": formula.encoded()}


def _digest(metadata: dict[str, str]) -> str:
    """Of all the other metadata. That covers the stored arrays too, since the JSON has their checksums and types."""
    covered = (f"{key}\n{metadata[key]}\n" for key in sorted(metadata) if key != _DIGEST_KEY)
    return hashlib.sha256("".join(covered).encode()).hexdigest()


def _encoded(entry: NodeEntry) -> dict[str, Any]:
    declared = {} if entry.type is None else {"dtype": entry.type.dtype.name, "shape": entry.type.shape}
    optional = {name: value for name, value in (("attrs", entry.attrs), ("exact", entry.exact)) if value}
    return {"op": entry.op, "inputs": entry.inputs, **declared, **optional}


def _checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(bytes_of(values).data) for name, values in arrays.items()}


def read_graph(path: Path) -> Description:
    """A description that has passed the verifier."""
    metadata = _metadata(path)
    try:
        arrays = dict(read_safetensors(path))
        return verify(_decoded(json.loads(metadata[_GRAPH_KEY]), arrays, metadata[_VERSION_KEY]))
    except FileError:
        raise
    except (ValueError, TypeError, RecursionError) as error:  # Ours, the JSON parser's, and NumPy's for odd shapes.
        reason = str(error)[:600].rstrip(".")
        raise FileError(f"{path} is not a sound graph: {reason}. Copy the file again, or save it anew.") from None


def _metadata(path: Path) -> dict[str, str]:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise FileError(f"cannot read {path}: there is no such file. Give the path that Graph.save wrote.")
    metadata = read_header(path).metadata
    if metadata.keys().isdisjoint([_VERSION_KEY, _GRAPH_KEY]):
        raise FileError(f"{path} holds arrays but no graph. Read it with pg.load, or write one with Graph.save.")
    is_whole, version = {_VERSION_KEY, _GRAPH_KEY} <= metadata.keys(), metadata.get(_VERSION_KEY)
    # Version 1 has no digest, so a file that has one cannot pass for it by a change to its version.
    if is_whole and (_DIGEST_KEY in metadata or version == str(VERSION)):
        is_whole = metadata.get(_DIGEST_KEY) == _digest(metadata)
    if not is_whole:
        raise FileError(f"{path} is damaged: its graph does not match its checksum. Copy it again, or save it anew.")
    if version not in ("1", str(VERSION)):
        raise FileError(
            f"{path} has graph format version {version!r:.20}, and this release reads versions up to {VERSION}. "
            "Upgrade parigrad."
        )
    return metadata


def _decoded(document: Any, arrays: dict[str, np.ndarray], version: str) -> Description:
    fields = {"name": str, "nodes": list, "outputs": list, "crc32": dict}
    if version != "1" and type(document) is dict and "sizes" in document:
        fields |= {"sizes": dict, "conditions": list}
    is_whole = type(document) is dict and {name: type(value) for name, value in document.items()} == fields
    require(is_whole, "it must have a name, a list of nodes, a list of outputs and a table crc32, and nothing else.")
    require(document["crc32"].keys() <= arrays.keys(), "a stored array that has a checksum is missing.")
    for name, checksum in _checksums(arrays).items():
        require(document["crc32"].get(name) == checksum, f"the stored array {name!r} does not match its checksum.")
        is_valid = arrays[name].dtype != bool_ or bytes_of(arrays[name]).max(initial=0) <= 1
        require(is_valid, f"the stored array {name!r} has bools that are neither 0 nor 1.")
    sizes = document.get("sizes", {})
    require(
        all(name and is_integer(n) and n >= 0 for name, n in sizes.items()),
        "each named size needs a value of 0 or more.",
    )
    conditions = tuple(_condition(x, sizes) for x in document.get("conditions", ()))
    entries: list[NodeEntry] = []
    ranks: list[int | None] = []
    for number, node in enumerate(document["nodes"]):
        try:
            require(type(node) is dict and type(node.get("op")) is str, "it names no op.")
            entries.append(entry := _entry(upgraded(node, ranks) if version == "1" else node, sizes))
            ranks.append(None if entry.type is None else len(entry.type.shape))
        except ArgumentError as error:
            raise ArgumentError(f"node {number} is not valid: {error}") from None
    return Description(
        document["name"], tuple(entries), _integers(document["outputs"], "outputs"), arrays, sizes, conditions
    )


def _condition(fields: Any, sizes: dict[str, int]) -> SizeCondition:
    require(type(fields) is dict and fields.keys() <= set(SizeCondition._fields), "a condition has unknown fields.")
    size, least, most, excluded = (_with_tuples(fields.get(name), sizes) for name in SizeCondition._fields)
    excluded = () if excluded is None else excluded
    are_integers = type(excluded) is tuple and all(
        type(x) is int for x in (*excluded, *(n for n in (least, most) if n is not None))
    )
    require(type(size) is Formula and are_integers, "a condition needs a formula, and integers to compare it with.")
    return SizeCondition(size, least, most, excluded)


def _entry(node: dict[str, Any], sizes: dict[str, int]) -> NodeEntry:
    require(node.keys() <= _FIELDS, f"its fields must be among {sorted(_FIELDS)}.")
    attrs, exact, declared = node.get("attrs", {}), node.get("exact", False), None
    require(type(attrs) is dict and type(exact) is bool, "its attrs must be a table, and exact true or false.")
    if "dtype" in node or "shape" in node:
        dtype = node.get("dtype")
        require(type(dtype) is str and dtype in _DTYPES, f"{dtype!r:.40} is not a dtype.")
        declared = ArrayType(
            _integers(_with_tuples(node.get("shape"), sizes), "its shape", Formula), _DTYPES[node["dtype"]]
        )
    attrs = {name: _with_tuples(value, sizes) for name, value in attrs.items()}
    return NodeEntry(node["op"], _integers(node.get("inputs"), "its inputs"), attrs, declared, exact)


def _with_tuples(value: Any, sizes: dict[str, int]) -> Any:
    if sizes and type(value) is dict and value.keys() == {"formula"}:
        return decoded_formula(value["formula"], sizes)
    return tuple([_with_tuples(item, sizes) for item in value]) if type(value) is list else value


def _integers(value: Any, what: str, other: type | None = None) -> tuple[int, ...]:
    is_valid = type(value) in (list, tuple) and all(
        type(x) is other or (type(x) is int and abs(x) < 1 << 63) for x in value
    )
    require(is_valid, f"{what} must be a list of integers.")
    return tuple(value)
