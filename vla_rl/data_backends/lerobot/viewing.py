"""For check-data: decodes every picture that training could draw from a camera, and keeps none."""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.data_backends.lerobot.cameras import Header, filmed, find_videos, group_starts
from vla_rl.data_backends.lerobot.episodes import Stretch
from vla_rl.data_backends.lerobot.faults import Fault, reporting, spans
from vla_rl.data_backends.lerobot.files import Folder
from vla_rl.data_backends.lerobot.metadata import Metadata
from vla_rl.data_backends.lerobot.pictures import embedded_image, read_group
from vla_rl.data_backends.lerobot.video import AGAIN, Movie
from vla_rl.errors import UserError

MOST_SIZES = 10
MOST_BAD_FRAMES = 50
"""Of an episode's video. Each costs decoding from the last keyframe again."""

Size = tuple[int, int]
"""Width and height."""


class Viewer:
    def __init__(self, folder: Folder, metadata: Metadata, indices: Sequence[int], key: str, fault: Fault) -> None:
        self._root, self._metadata, self._key, self._fault = folder.root, metadata, key, fault
        self._kind = metadata.features[key]["dtype"]
        self._videos = find_videos(folder, metadata, indices, key, fault) if self._kind == "video" else {}
        self._open: tuple[Movie, Header] | None = None
        self._unreadable: set[Path] = set()
        # Neighbouring episodes share these.
        self._starts, self._group = lru_cache(1)(group_starts), lru_cache(1)(read_group)
        self._frames, self._sizes = 0, set[Size]()

    def view(self, episode: Stretch, timestamps: np.ndarray | None) -> dict[int, Size]:
        """The sizes of the frames that decode. Without `timestamps`, a video's frames cannot be told."""
        sizes: dict[int, Size] = {}
        with reporting(self._fault):
            if self._kind == "image":
                self._view_images(episode, sizes)
            elif timestamps is not None and (path := self._videos.pop(episode.index, None)) and self._opens(path):
                self._view_video(episode, timestamps, sizes)
        self._frames += len(sizes)
        self._sizes = set(sorted({*self._sizes, *sizes.values()})[-MOST_SIZES:])
        return sizes

    def finish(self) -> dict[str, Any]:
        """Try the videos of the episodes whose tables could not be read, and summarise."""
        for path in self._videos.values():
            self._opens(path)
        return {"kind": self._kind, "sizes": [list(size) for size in sorted(self._sizes)], "frames": self._frames}

    def close(self) -> None:
        if self._open:
            self._open[0].close()
        self._open = None

    def _opens(self, path: Path) -> bool:
        if path not in self._unreadable and not (self._open and self._open[0].path == path):
            self.close()
            with reporting(self._fault):
                movie = Movie(path, self._metadata.fps)
                try:
                    self._open = movie, Header.of(movie)
                except UserError:
                    movie.close()
                    raise
            if not self._open:
                self._unreadable.add(path)
        return path not in self._unreadable

    def _view_video(self, episode: Stretch, timestamps: np.ndarray, sizes: dict[int, Size]) -> None:
        assert self._open
        movie, header = self._open
        times = filmed(episode, timestamps, header, *self._metadata.video_span(episode.index, self._key)).times
        bad, cause, lost = [], "", True
        for frame, time in enumerate(times.tolist()):
            try:
                if lost:
                    movie.rewind()
                    movie.approach(time)
                    movie.advance(time)
                picture, lost = movie.reach(time), False
                if picture.is_corrupt:
                    raise UserError(f"The video {movie.path} is damaged, and the decoder guessed at pixels. {AGAIN}")
                sizes[frame] = picture.width, picture.height
            except UserError as error:
                bad.append(frame)
                cause, lost = cause or str(error), True
            if len(bad) == MOST_BAD_FRAMES:
                raise UserError(f"Episode {episode.index}, frame {spans(bad)}, after which none was tried: {cause}")
        if bad:
            raise UserError(f"Episode {episode.index}, frame {spans(bad)}: {cause}")

    def _view_images(self, episode: Stretch, sizes: dict[int, Size]) -> None:
        starts, causes = self._starts(episode.table, self._key), {}
        for frame in np.argsort(episode.rows).tolist():
            row = int(episode.rows[frame])
            group = bisect.bisect_right(starts, row) - 1
            try:
                value = self._group(episode.table, self._key, group)[row - starts[group]]
                sizes[frame] = embedded_image(episode.table, self._key, value, self._root).size
            except UserError as error:
                causes[frame] = str(error)
        if causes:
            raise UserError(f"Episode {episode.index}, frame {spans(sorted(causes))}: {causes[min(causes)]}")
