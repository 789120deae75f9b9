"""Reads routing from CSV files as people and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import _native
from ..._errors import InvalidArgument

_SEPARATORS = ",;\t| "
# UTF-32's marks come first, because UTF-16's is a prefix of one of them.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LONG_NAMES = re.compile(r"^(e|w)(?:xpert|eight)(?=\d)")
# Comments, Markdown fences and a spreadsheet's totals.
_NOT_DATA = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A)|```|\W*((grand |sub)?totals?|sum)\b)", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\1\d{3})*")


@dataclass(frozen=True)
class TokenChoices:
    """One layer's `[tokens, top_k]` ids and weights. `experts` covers every layer of the file."""

    name: str
    experts: int
    ids: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class ExpertCounts:
    """How many tokens chose each expert in one layer."""

    name: str
    experts: int
    counts: np.ndarray


@dataclass(frozen=True, slots=True)
class _Row:
    place: str
    cells: dict[str, str]
    separator: str

    def error(self, cause: str) -> InvalidArgument:
        return InvalidArgument(f"{self.place}: {cause}")

    def number(self, column: str) -> float:
        text = self.cells[column]
        try:
            value = float(text.replace("\u2212", "-").replace(",", "."))
        except ValueError:
            value = math.nan
        if not abs(value) < 1e18 or "_" in text:
            raise self.error(f"{column} is {repr(text) if text else 'empty'}; expected a number")
        return value

    def integer(self, column: str, least: int = 0) -> int:
        text = self.cells[column]
        if grouped := _GROUPED.fullmatch(text):
            mark = grouped[1]
            if mark in ",." and text.count(mark) == 1 and mark != self.separator:
                raise self.error(
                    f"{column} is {text!r}, where {mark!r} may mark decimals or thousands; use digits only"
                )
            return int(text.replace(mark, ""))
        value = self.number(column)
        if not value.is_integer() or value < least:
            raise self.error(f"{column} is {text!r}; expected a whole number, {least} or more")
        return int(value)

    def expert(self, column: str, least: int = 0) -> int:
        expert, limit = self.integer(column, least), _native.limits["experts"]
        if expert >= limit:
            raise self.error(f"{column} is {expert}; expert ids end at {limit - 1}")
        return expert


def read_routing(path: str, layer: int | None = None) -> TokenChoices | ExpertCounts:
    """Return `layer`, or the lowest one, of a file with a row per token or a row per expert."""
    rows = list(_rows(path))
    if not rows:
        raise InvalidArgument(f"{path} has a header but no rows")
    name, columns = Path(path).name, list(rows[0].cells)
    chosen = np.ones(len(rows), bool)
    if "layer" in columns:
        layers = np.array([row.integer("layer") for row in rows])
        layer = int(layers.min()) if layer is None else layer
        name, chosen = f"{name} layer {layer}", layers == layer
        if not chosen.any():
            raise InvalidArgument(f"--layer is {layer}, but {path} has layers {np.unique(layers).tolist()}")
    elif layer is not None:
        raise InvalidArgument(f"--layer is {layer}, but {path} has no layer column")
    return (_token_choices if _numbered(columns, "e") else _expert_counts)(name, rows, chosen)


def _token_choices(name: str, rows: list[_Row], chosen: np.ndarray) -> TokenChoices:
    columns = list(rows[0].cells)
    id_columns, weight_columns = _numbered(columns, "e"), _numbered(columns, "w")
    ids = np.array([_distinct_experts(row, id_columns) for row in rows], np.int64)
    if ids[chosen].max() < 0:
        raise InvalidArgument(f"{name}: no token chooses an expert")
    weights = np.full(ids.shape, 1 / len(id_columns), np.float32)
    if weight_columns:
        weights[:] = [[row.number(column) for column in weight_columns] for row in rows]
    order = np.flatnonzero(chosen)
    if "token" in columns:
        # Numbers that identify the tokens give their order, however the rows were sorted since.
        numbers = [rows[index].cells["token"] for index in order]
        if all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers):
            order = order[np.argsort([int(number) for number in numbers])]
    return TokenChoices(name, int(ids.max()) + 1, ids[order], weights[order])


def _distinct_experts(row: _Row, columns: list[str]) -> list[int]:
    ids = [row.expert(column, least=-1) for column in columns]
    for index, expert in enumerate(ids):
        if expert >= 0 and expert in ids[:index]:
            raise row.error(f"{columns[index]} repeats expert {expert}; write -1 for no choice")
    return ids


def _expert_counts(name: str, rows: list[_Row], chosen: np.ndarray) -> ExpertCounts:
    experts = np.array([row.expert("expert") for row in rows])
    counts = np.array([row.integer("count") for row in rows], np.float64)
    total = int(experts.max()) + 1
    repeats = np.bincount(experts[chosen]).max()
    if repeats > 1:
        name += f" ({repeats} rows per expert, summed)"
    return ExpertCounts(name, total, np.bincount(experts[chosen], counts[chosen], total))


def _rows(path: str) -> Iterator[_Row]:
    """Yield the rows below the header. Blank rows and repeats of the header are left out."""
    lines = re.split(r"\r\n|\r|\n", _text(path).rstrip("\x1a"))
    start, separator, header = _find_header(path, lines)
    _check_header(f"{path}, line {start + 1}", header)
    width = max(index for index, name in enumerate(header) if name) + 1
    body = ["" if _NOT_DATA.match(line) else line for line in lines[start + 1 :]]
    reader = csv.reader(_tidy(body, separator), delimiter=separator, skipinitialspace=True)
    while True:
        place = f"{path}, line {start + 2 + reader.line_num}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InvalidArgument(f"{place}: {error}; is a quote left open?") from None
        if not any(cells) or (
            _column_name(cells[0]) == header[0] and list(map(_column_name, cells)) == header
        ):
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise InvalidArgument(
                f"{place}: {len(cells)} fields, but the header on line {start + 1} has {width}"
            )
        yield _Row(place, dict(zip(header, cells, strict=False)), separator)


def _text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InvalidArgument(f"{path} is a workbook or an archive; save or unpack it as CSV")
    unmarked = "utf-16-le" if data[1:2] == b"\0" else "utf-16-be" if data[:1] == b"\0" else "utf-8"
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), unmarked)
    # Only ASCII matters here, so titles and notes may be in any encoding.
    text = unicodedata.normalize("NFKC", data.decode(encoding, errors="replace"))
    return text.replace("\ufeff", "").replace("\0", "\ufffd")


def _tidy(lines: list[str], separator: str) -> list[str]:
    return [" ".join(line.split()) for line in lines] if separator == " " else lines


def _find_header(path: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index, separator and column names of the first line that is a header."""
    # Words between spaces may be a title, so they count only if no other line is a header.
    for separators in (_SEPARATORS[:-1], _SEPARATORS[-1]):
        for index, line in enumerate(lines[:1000]):
            for separator in sorted(separators, key=line.count, reverse=True):
                tidied = _tidy([line.lstrip("#")[: csv.field_size_limit()]], separator)
                cells = next(csv.reader(tidied, delimiter=separator, skipinitialspace=True))
                header = [_column_name(cell) for cell in cells]
                if {"e0", "e1"} & set(header) or {"expert", "count"} <= set(header):
                    return index, separator, header
    first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), None)
    if first is None:
        raise InvalidArgument(f"{path} is empty")
    raise InvalidArgument(
        f"{path}, line {first[0]}: {first[1][:60]!r} is not a header, and none follows; expected the columns "
        "e0, e1, ... (a row per token) or expert and count (a row per expert)"
    )


def _column_name(cell: str) -> str:
    return _LONG_NAMES.sub(r"\1", re.sub(r"[\s_]", "", cell.casefold()))


def _numbered(header: list[str], letter: str) -> list[str]:
    return sorted(
        (name for name in header if re.fullmatch(rf"{letter}\d+", name)), key=lambda name: int(name[1:])
    )


def _check_header(place: str, header: list[str]) -> None:
    ids, weights = _numbered(header, "e"), _numbered(header, "w")
    for name in ("layer", "token", "expert", "count", *ids, *weights):
        if header.count(name) > 1:
            raise InvalidArgument(f"{place}: the header has column {name} twice")
    for number, name in enumerate(ids, 1 if ids[:1] == ["e1"] else 0):
        if name != f"e{number}":
            raise InvalidArgument(f"{place}: the header has {name} but no e{number}")
    if ids and weights and [name[1:] for name in ids] != [name[1:] for name in weights]:
        raise InvalidArgument(
            f"{place}: the weights {', '.join(weights)} do not match the ids {', '.join(ids)}"
        )
