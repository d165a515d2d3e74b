"""Image files of a run, as data for the page. A log may name any path, so only real images inside the run pass."""

import base64
import io
import re
from pathlib import Path
from typing import NamedTuple

from PIL import Image

MOST_BYTES, MOST_BYTES_IN_ALL, MOST_PIXELS = 4_000_000, 16_000_000, 25_000_000
MOST_EPISODES = 8
FORMATS = ("JPEG", "PNG", "GIF")
SHOWN = re.compile(r"(?P<what>.*?)(-(?P<verdict>success|failure))?(\.(?P<repeat>\d+))?\.(gif|png)", re.DOTALL)


class Picture(NamedTuple):
    name: str
    source: str = ""
    """A data: URL, unless there is a `problem`."""
    problem: str = ""
    is_tiny: bool = False


class Film(NamedTuple):
    """A video of an episode, or an open-loop plot."""

    picture: Picture
    caption: str
    verdict: str | None
    is_plot: bool


class Album:
    """Reads the pictures of one run, up to its share of the page."""

    def __init__(self, folder: Path, runs: int) -> None:
        self._folder, self._room = folder.resolve(), MOST_BYTES_IN_ALL // runs

    def picture(self, name: str) -> Picture:
        try:
            path = (self._folder / name).resolve()
            if not path.is_relative_to(self._folder):
                return Picture(name, problem="is outside the run's folder")
            if not path.is_file():
                return Picture(name, problem="is missing")
            if path.stat().st_size > min(MOST_BYTES, self._room):
                return Picture(name, problem="is too large for this page")
            content = path.read_bytes()
            with Image.open(io.BytesIO(content), formats=FORMATS) as image:
                if image.width * image.height > MOST_PIXELS:
                    return Picture(name, problem="is too large for this page")
                image.load()
        except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError):
            return Picture(name, problem="cannot be read as an image")
        self._room -= len(content)
        source = f"data:{Image.MIME[image.format or '']};base64,{base64.b64encode(content).decode()}"
        return Picture(name, source, is_tiny=max(image.size) < 128)

    def films(self) -> list[tuple[int, list[Film]]]:
        """What `validate` has left for the last and the first step that it was given."""
        folders = {
            int(step): path
            for path in self._folder.glob("validation/step-*/")
            if (step := path.name.removeprefix("step-")).isdecimal()
        }
        ends = sorted({min(folders), max(folders)}, reverse=True) if folders else []
        return [(step, films) for step in ends if (films := self._films_in(folders[step]))]

    def _films_in(self, folder: Path) -> list[Film]:
        """Of an episode that was filmed several times, the newest."""
        found = [match for path in folder.glob("*.*") if path.is_file() and (match := SHOWN.fullmatch(path.name))]
        found.sort(key=lambda match: ((folder / match[0]).stat().st_mtime, int(match["repeat"] or 1)))
        newest = {match["what"]: match for match in found}
        return [
            Film(
                self.picture(str(folder.relative_to(self._folder) / newest[what][0])),
                what.replace("-", " "),
                newest[what]["verdict"],
                newest[what][0].endswith(".png"),
            )
            for what in sorted(newest, key=lambda what: (len(what), what))[:MOST_EPISODES]
        ]
