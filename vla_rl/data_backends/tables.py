"""Rows out of JSONL, JSON and Parquet files and Hub datasets."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError, one_line

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")


@dataclass
class Table:
    rows: list[tuple[str, dict[str, Any]]]
    """Each row, after the name by which messages refer to it."""
    folder: Path
    """What the paths in the rows are relative to."""

    def fingerprint(self) -> str:
        """Of the content, so that a file may be moved or saved again."""
        digest = hashlib.blake2b(digest_size=8)
        for _, row in self.rows:
            digest.update(json.dumps(row, sort_keys=True, default=_digestible).encode())
        return f"{len(self.rows)} rows, {digest.hexdigest()}"


def _digestible(value: Any) -> str:
    return hashlib.blake2b(value).hexdigest() if isinstance(value, bytes) else str(value)


def read_table(key: str, place: str, split: str, subset: str | None) -> Table:
    """Read what the setting `key=place` names. `split` and `subset` apply to datasets, not to single files."""
    path = Path(place)
    if path.is_file():
        if split != "train":
            raise UserError(
                f"{place} is a single file, so it has no split '{split}'. "
                "Give each split a file of its own: data.path and data.val_path."
            )
        table = Table(list(_read_file(path)), path.parent)
    elif path.is_dir() or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", place) and not _has_file_suffix(path)):
        table = Table(list(_read_dataset(key, place, split, subset)), path if path.is_dir() else Path())
    else:
        raise UserError(f"{key}={place}: there is no such file or folder. Check the path; a Hub id is owner/name.")
    if not table.rows:
        raise UserError(f"{key}={place} has no rows.")
    return table


def _has_file_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*SUFFIXES, ".csv", ".tsv", ".txt", ".gz")


def _read_file(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: cannot read '{path.suffix}' files. Use one of {', '.join(SUFFIXES)}.")
    try:
        for name, row in _read_parquet(path) if path.suffix.lower() == ".parquet" else _read_json(path):
            if not isinstance(row, dict):
                raise UserError(f'{name}: a row must be an object, such as {{"prompt": "..."}}.')
            yield name, row
    except OSError as error:
        raise UserError(f"Cannot read {path}: {one_line(error)}") from error


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """One array of rows, or rows one after another, each on one line or on several."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not UTF-8. Save the file as UTF-8.") from error
    decoder, blank = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    line, counted, end = 1, 0, 0
    while (start := blank.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = error.lineno if text[start] == "[" else line
            raise UserError(f"{path}, line {where} is not valid JSON: {error.msg}. Mend or remove it.") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {line} cannot be read: {one_line(error)}") from error
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file: {one_line(error)}") from error
    yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_dataset(key: str, place: str, split: str, subset: str | None) -> Iterator[tuple[str, Any]]:
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"{key}={place} needs the hub extra: pip install 'datasets>=4'.") from error

    try:
        if any((Path(place) / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            dataset = datasets.load_from_disk(place)
            dataset = dataset[split] if isinstance(dataset, dict) else dataset
        else:
            dataset = datasets.load_dataset(place, subset, split=split)
    except (OSError, ValueError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"Cannot load the split '{split}' of {key}={place}. Check the name, data.split, data.subset and the "
            f"network, or give a local file. Cause: {one_line(error)[:400]}"
        ) from error
    # As Arrow, images stay encoded until their row is drawn.
    rows = dataset.with_format("arrow")[:].to_pylist()
    yield from ((f"{place}, {split} row {number}", row) for number, row in enumerate(rows, 1))
