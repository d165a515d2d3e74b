"""A file's bytes as text."""

import codecs
import logging
import re
from pathlib import Path
from typing import TextIO

import charset_normalizer

from vla_rl.errors import UserError

log = logging.getLogger(__name__)

SAMPLE_BYTES = 2**16
WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
UNDECODED = re.compile("[\udc80-\udcff]")
OTHER_ALPHABET = re.compile(rb"[\x80-\xff]{4,}")
"""Western accents stand alone or in pairs. In other alphabets, whole words are beyond ASCII."""
NOT_TEXT = "is not UTF-8, UTF-16 or Windows-1252 throughout. Save the file as UTF-8."


def open_text(path: Path) -> TextIO:
    """Lines end in `\\n`. A byte that does not fit matches `UNDECODED`, so that it spoils only its own row."""
    encoding = _encoding(path)
    if encoding == "cp1252":
        log.info("%s is not UTF-8. Reading it as Windows-1252.", path)
    return path.open(encoding=encoding, errors="surrogateescape")


def read_text(path: Path) -> str:
    """All of a small file."""
    try:
        with open_text(path) as file:
            text = file.read()
    except UnicodeError as error:
        raise UserError(f"{path} {NOT_TEXT}") from error
    if stray := UNDECODED.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise UserError(f"{path}, line {line} {NOT_TEXT}")
    return text.removeprefix("\ufeff")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or start.count(0) > 4:
            match = charset_normalizer.from_bytes(start, cp_isolation=WIDE, threshold=10).best()
            return match.encoding if match else "utf-16"
        file.seek(0)
        # The first accent may be far into the file.
        while (sample := file.read(SAMPLE_BYTES)) and sample.isascii():
            pass
        sample += file.readline(SAMPLE_BYTES)
    # Nearly any bytes pass for Windows-1252, so one damaged byte would garble all the rest of a UTF-8 file.
    text = sample.decode(errors="ignore")
    if len(text) - len(text.encode("ascii", "ignore")) >= len(sample) - len(text.encode()):
        return "utf-8"
    beyond_ascii = len(sample) - len(sample.decode("ascii", "ignore"))
    return "cp1252" if 2 * sum(map(len, OTHER_ALPHABET.findall(sample))) < beyond_ascii else "utf-8"
