"""The documents in one column of a Parquet, Arrow, CSV or TSV file, which `pyarrow` reads a part at a time."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from parigrad.core.errors import Error, FileError
from parigrad.core.extras import require
from parigrad.core.text import counted
from parigrad.data import formats
from parigrad.data.decoding import DecodedStream
from parigrad.data.formats import Format, NoDocumentsError

_BATCH_ROWS, _BLOCK = 128, 1 << 20
_DELIMITERS = {Format.CSV: ",;\t|", Format.TSV: "\t,;|"}
_MAX_TITLE_ROWS = 10
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 16, 8192
_OPEN_CELL = r'"(?:[^"]++|"")*+'  # Quoted, up to its closing quote.


def _column(names: list[str], field: str) -> int | None:
    """Spreadsheets have "Text" where programs have "text"."""
    alike = (place for place, name in enumerate(names) if name.strip().casefold() == field.casefold())
    return names.index(field) if field in names else next(alike, None)


def stored_documents(stored: io.BufferedReader, name: str, format: Format, field: str) -> Iterator[str]:
    """Of Parquet or Arrow. Nulls are left out."""
    with _table(stored, name, format) as (schema, batches):
        column, strings = _text_column(schema, name, format, field), require("pyarrow").large_string()
        for batch in batches([column]):
            (values := batch.column(column)).validate(full=True)
            for start in range(0, len(values), _BATCH_ROWS):
                yield from filter(None, values.slice(start, _BATCH_ROWS).cast(strings).to_pylist())


def stored_sample(name: str, format: Format) -> str:
    """The start of each column of Parquet or Arrow that has strings in it, at any depth."""
    with open(name, "rb") as stored, _table(stored, name, format) as (schema, batches):
        columns = [x.name for x in schema if "string" in str(x.type)]
        if not columns or (batch := next(batches(columns), None)) is None:
            return ""
        batch = batch.slice(0, _SAMPLE_ROWS)
        batch.validate(full=True)
        return "".join(f"{batch.column(column).to_pylist()!s:.{_SAMPLE_CHARACTERS}}" for column in columns)


@contextmanager
def _table(
    stored: io.BufferedReader, name: str, format: Format
) -> Iterator[tuple[Any, Callable[[list[str]], Iterator[Any]]]]:
    """Its schema, and what gives its batches with at least these columns."""
    if not stored.seekable():
        raise FileError(f"{name} is {format.value}, which cannot be read from a pipe. Name the file itself.")
    pyarrow = require("pyarrow", "data", f"{name} is {format.value}, which needs")
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    try:
        if format is Format.PARQUET:
            table = require("pyarrow.parquet").ParquetFile(
                stored, buffer_size=_BLOCK, pre_buffer=False, page_checksum_verification=True
            )
            yield table.schema_arrow, lambda names: table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
        elif formats.table_format(stored.peek()) is Format.ARROW:
            table = pyarrow.ipc.open_file(stored, options=options)
            yield table.schema, lambda _: map(table.get_batch, range(table.num_record_batches))
        else:
            table = pyarrow.ipc.open_stream(stored, options=options)
            yield table.schema, lambda _: iter(table)
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        if isinstance(error, Error) or getattr(error, "errno", None):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise FileError(f"{name} is damaged {format.value} ({reason:.200}). Download or copy it again.") from None


def _text_column(schema: Any, name: str, format: Format, field: str) -> str:
    if (place := _column(schema.names, field)) is None:
        raise NoDocumentsError(formats.no_field(f"{name}, which is {format.value},", "column", field, schema.names))
    kind = schema.types[place]
    kind = kind.value_type if require("pyarrow").types.is_dictionary(kind) else kind
    if str(kind).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
        raise NoDocumentsError(
            f"{name}: the column {field!r} holds {str(kind):.80}, not strings. Name another with --text-field."
        )
    return schema.names[place]


class _TableHeader(NamedTuple):
    delimiter: str
    columns: int
    place: int  # Of the text among the columns.
    lines: int  # Up to its end.
    is_spaced: bool  # Whether spaces follow its delimiters, and so those of the rows.


def _header(block: str, name: str, format: Format, field: str) -> _TableHeader:
    """The first row of several cells, by whichever delimiter gives it the field. Rows of one cell are titles."""
    seen: list[list[str]] = []
    for delimiter in _DELIMITERS[format]:
        rows = csv.reader(io.StringIO(block), delimiter=delimiter, skipinitialspace=True)
        try:
            for number, names in enumerate(islice(filter(any, rows), _MAX_TITLE_ROWS)):
                is_wide = sum(map(bool, names)) > 1
                if (is_wide or not number) and (place := _column(names, field)) is not None:
                    line = block.split("\n", rows.line_num)[rows.line_num - 1]
                    is_spaced = f"{delimiter} " in re.sub(f'{_OPEN_CELL}"', "", line)
                    return _TableHeader(delimiter, len(names), place, rows.line_num, is_spaced)
                seen += [names] * (is_wide or not number)
                if is_wide:
                    break
        except csv.Error:  # A cell far too long to be a name.
            continue
    names = max(seen, key=lambda names: sum(map(bool, names)), default=[])
    raise NoDocumentsError(formats.no_field(f"{name}, which is {format.value},", "column", field, names))


def _is_quoted(block: str, header: _TableHeader) -> bool:
    """Some programs write TSV with CSV's quotes, and others with none, so that its quotes are part of the text."""
    if header.delimiter != "\t":
        return True
    if not re.fullmatch(rf'(?:(?:{_OPEN_CELL}"|[^"\t\n]*+)(?:[\t\n]|\Z))*+(?:{_OPEN_CELL})?', block):
        return False
    # Two stray quotes may happen to pair up. Then the lines from one to the other are whole rows.
    lines = list(filter(None, block.split("\n")))
    has_whole_rows = header.columns > 1 and all(line.count("\t") == header.columns - 1 for line in lines)
    return not (has_whole_rows and any(line.count('"') % 2 for line in lines))


def _unspaced(block: str, delimiter: str) -> str:
    return re.sub(rf' *+({_OPEN_CELL}"?[^{delimiter}\n]*+|[^{delimiter}\n]*+)', r"\1", block)


def _check_quotes(block: str, delimiter: str, name: str, first_line: int) -> None:
    """`pyarrow` would drop the quotes that break CSV's rules, and go on."""
    cell = rf'(?:{_OPEN_CELL}"|(?!")[^{delimiter}\n]*+)'
    end = re.match(rf"(?:{cell}(?:[{delimiter}\n]|\Z))*+", block).end()  # type: ignore[union-attr]
    if end < len(block) and not re.fullmatch(_OPEN_CELL, block[end:]):
        line = first_line + block.count("\n", 0, end)
        raise FileError(
            f"{name}, line {line} has text after a closing quote: {block[end : end + 60]!r}. "
            "Put the whole cell in quotes, and double each quote within it."
        )


def delimited_documents(text: DecodedStream, name: str, format: Format, field: str) -> Iterator[str]:
    """Of CSV or TSV. `pyarrow`'s own streaming would read 32 blocks ahead, and take an unclosed quote for text."""
    lines = text.lines(formats.MAX_RECORD)
    block = _block(lines, _BLOCK, name)
    header = _header(block, name, format, field)
    require("pyarrow", "data", f"{name} is {format.value}, which needs")
    block, done = "".join(block.split("\n", header.lines)[header.lines :]), header.lines
    is_quoted, line = None, header.lines + 1
    while True:
        block = _unspaced(block, header.delimiter) if header.is_spaced else block
        if '"' in block and (is_quoted := _is_quoted(block, header) if is_quoted is None else is_quoted):
            _check_quotes(block, header.delimiter, name, line)
        texts, unfinished = _rows(block, header, bool(is_quoted), f"{name}, which is {format.value},", done)
        done, line = done + len(texts), line + block.count("\n") - unfinished.count("\n")
        if len(unfinished) > formats.MAX_RECORD or max(map(len, texts), default=0) > formats.MAX_RECORD:
            raise formats.too_long(f"a row of {name}")
        yield from texts
        if not (more := _block(lines, max(_BLOCK, len(unfinished)), name)):
            break
        block = unfinished + more
    if unfinished:
        raise FileError(
            f"{name}, row {done + 1} opens a quote that never closes: {unfinished[:60]!r}. Correct it, or get it again."
        )


def _block(lines: Iterator[str], least: int, name: str) -> str:
    taken = []
    for line in lines:
        taken.append(line)
        if (least := least - len(line)) <= 0:
            break
    if taken and len(taken[-1].rstrip("\n")) > formats.MAX_RECORD:
        raise formats.too_long(f"a row of {name}")
    return "".join(taken)


def _rows(block: str, header: _TableHeader, is_quoted: bool, name: str, done: int) -> tuple[list[str], str]:
    """The text of each row that ends in these lines, and the start of a row that does not."""
    pyarrow, library = require("pyarrow"), require("pyarrow.csv")
    # It closes any open quote and has too many cells, so the parser hands back the row that it falls in.
    end = "\n" * (not block.endswith("\n")) + '\0"' + header.delimiter * header.columns
    invalid: list[Any] = []
    names = [str(place) for place in range(header.columns)]
    data = pyarrow.BufferOutputStream()  # The parser's thread must hold no Python object as Python exits.
    try:
        data.write((block + end).encode())
    except UnicodeEncodeError:
        raise FileError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    size = data.tell()
    table = library.read_csv(
        pyarrow.BufferReader(data.getvalue()),
        library.ReadOptions(use_threads=False, block_size=size + 1, column_names=names),
        library.ParseOptions(
            delimiter=header.delimiter,
            quote_char=is_quoted and '"',
            newlines_in_values=True,
            invalid_row_handler=lambda row: invalid.append(row) or "skip",  # type: ignore[func-returns-value]
        ),
        library.ConvertOptions(column_types={names[header.place]: "string"}, include_columns=[names[header.place]]),
    )
    *others, last = invalid
    for row in others:
        if row.text.replace(header.delimiter, "").strip():
            raise FileError(
                f"{name} has {counted(row.actual_columns, 'cell')} in row {done + row.number}, and {header.columns} "
                f"in its header: {row.text[:60]!r}. Correct the row: a cell with {header.delimiter!r} needs quotes."
            )
    return table.column(0).to_pylist(), last.text.rpartition("\0")[0]
