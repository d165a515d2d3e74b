"""How large a row and its media may be. Each limit is far above real use, and stops a file that would fill memory."""

from collections.abc import Mapping
from typing import Any

from vla_rl.errors import UserError

ROW_SIZE = 64 * 2**20
"""Characters of text, or bytes."""
DEPTH = 64
PIXELS = 120_000_000
DOWNLOAD_BYTES = 64 * 2**20
DOWNLOAD_SECONDS = 30.0


def too_large() -> str:
    return f"is larger than the limit of {ROW_SIZE:,} bytes for a row. Keep media in files, and give their paths."


def too_deep() -> str:
    return f"is nested deeper than the limit of {DEPTH} levels. Flatten it."


def check_row(row: Mapping[str, Any]) -> None:
    """Level by level, so that no depth can exhaust the stack."""
    size, level = 0, list(row.values())
    for _ in range(DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, dict | list):
                size += len(value)
                below += value.values() if isinstance(value, dict) else value
            if size > ROW_SIZE:
                raise UserError(f"the row {too_large()}")
        if not (level := below):
            return
    raise UserError(f"the row {too_deep()}")


def check_pixels(width: int, height: int) -> None:
    """Raises ValueError, as a decoder does for a picture that it cannot read."""
    if width * height > PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {PIXELS:,} pixels. Scale it down.")
