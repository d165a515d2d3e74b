"""Rows out of CSV and TSV files, as spreadsheets save them. Every cell is text."""

import csv
import logging
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from vla_rl.charsets import NOT_TEXT, UNDECODED, open_text
from vla_rl.data_backends import limits
from vla_rl.data_backends.columns import plain_name
from vla_rl.errors import UserError

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"
"""As the delimiter, it leaves a line whole."""
HEAD_LINES = 100
HEAD_SIZE = 2**18
TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
FENCE = re.compile(r"```\w*")
BLANK = " \t\n\xa0\x1a"


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    is_padded: bool
    """Whether a space follows each delimiter."""


def read_csv(path: Path, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    """As `read_json`. The header is the line with the `expected` names, and what is above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_SIZE))
    with open_text(path) as file:
        head = file.read(HEAD_SIZE).lstrip("\ufeff").split("\n", HEAD_LINES)[:HEAD_LINES]
        if not "".join(head).strip(BLANK):
            return
        header = _find_header(path, head, expected)
        file.seek(0)
        names = [cell.strip() for cell in header.cells]
        if twice := next((name for at, name in enumerate(names) if name and name in names[:at]), None):
            raise UserError(f"{path}, line {header.line} has two columns named '{twice}'. Rename or remove one.")
        for line, cells in _records(file, header):
            name = f"{path}, line {line}"
            if isinstance(cells, str):
                yield name, UserError(f"{name} {cells}")
            # Files that were joined repeat the header.
            elif (text := "".join(cells).strip(BLANK)) and cells != header.cells and not FENCE.fullmatch(text):
                yield name, _row(name, names, cells, header.delimiter)


def _row(name: str, names: list[str], cells: list[str], delimiter: str) -> dict[str, str | None] | UserError:
    if UNDECODED.search("".join(cells)):
        return UserError(f"{name} {NOT_TEXT}")
    if len(cells) != len(names) and (any(names[len(cells) :]) or "".join(cells[len(names) :]).strip()):
        return UserError(
            f"{name} has {len(cells)} cell(s), but the header has {len(names)}. Give each column a cell, and put "
            f'"quotes" around one that holds {delimiter!r} or a line break.'
        )
    row = {key: _text(cell) for key, cell in zip(names, cells, strict=False) if key}
    if TOTAL.fullmatch(cells[0].strip()) and None in row.values():
        return UserError(f"{name} looks like a spreadsheet's total. Remove it, or if it is a row, fill its cells.")
    return row


def _text(cell: str) -> str | None:
    """`="007"` is how a spreadsheet is made to keep the zeros."""
    if cell.startswith('="') and re.fullmatch(r'="[^"]*"', cell):
        return cell[2:-1]
    return cell if cell.strip() else None


def _find_header(path: Path, head: list[str], expected: Collection[str]) -> _Header:
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t ]*', head[0], re.IGNORECASE)
    best, best_rank = None, (False, 0, 0, 0)
    for delimiter in declared[1] if declared else DELIMITERS:
        reader = csv.reader((f"{line}\n" for line in head), delimiter=delimiter, skipinitialspace=True)
        records = [(reader.line_num, cells) for cells in reader if "".join(cells).strip(BLANK)]
        for at, (line, cells) in enumerate(records):
            known = sum(plain_name(cell) in expected for cell in cells if len(cell) < 1000)
            is_table = len(cells) > 1 and all(len(below) > 1 for _, below in records[at + 1 : at + 2])
            # A title may be a column's name too, but it stands alone in its line.
            if known and (rank := (is_table, known, -line, len(cells))) > best_rank:
                best = _Header(line, cells, delimiter if len(cells) > 1 else ONE_COLUMN, False)
                best_rank = rank
    if best is None:
        lines = head[bool(declared) :] or head
        first = next((line for line in lines if any(mark in line for mark in DELIMITERS)), lines[0])
        raise UserError(
            f"{path} has no header with a column such as prompt, question or messages. Its table begins "
            f"{first[:200]!r}. Add a header, or name yours: data.columns='{{prompt: NAME, answer: NAME}}'."
        )
    if best.line > 1 + bool(declared):
        log.info("%s: the header is line %d. The lines above it are not read.", path, best.line)
    text = head[best.line - 1].rstrip(f"{best.delimiter} ")
    return best._replace(is_padded=0 < text.count(best.delimiter) == text.count(f"{best.delimiter} "))


class _Lines:
    """Feeds `csv.reader`. It keeps the lines of the present record, to bound them and to read them again."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._again = file, deque[str]()
        self._size, self._read_twice = 0, 0
        self.record: list[str] = []
        self.first = 1
        """The line on which the record begins."""

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else self._file.readline(limits.ROW_SIZE + 1)
        if not line:
            raise StopIteration
        self.record.append(line)
        self._size += len(line)
        if self._size > limits.ROW_SIZE:
            while line and not line.endswith("\n"):
                line = self._file.readline(HEAD_SIZE)
            raise OverflowError
        return line.removeprefix("\ufeff")

    def begin(self) -> None:
        self.first += len(self.record)
        self.record, self._size = [], 0

    def give_back(self) -> None:
        """The lines that an open quote swallowed are rows. None goes back twice, which keeps the time linear."""
        if self.first >= self._read_twice:
            self._read_twice = self.first + len(self.record) - 1
            self._again.extendleft(reversed(self.record[1:]))
            del self.record[1:]


def _records(file: TextIO, header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """Below the header: each record's first line, and its cells or what is wrong with it."""
    lines = _Lines(file)
    deque(islice(lines, header.line), maxlen=0)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    while True:
        lines.begin()
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            return
        except OverflowError:
            cells = limits.too_large() if len(lines.record) == 1 else "opens a quote that does not close. Close it."
            lines.give_back()
        except csv.Error:
            lines.give_back()
            cells = 'has a quote that does not close at the end of its cell. Inside quotes, write a quote as "".'
            if header.delimiter == "\t" and len(lines.record) == 1:  # Most programs write TSV with no quoting.
                cells = lines.record[0].removesuffix("\n").split("\t")
        yield lines.first, cells
