"""Chooses the cameras, and checks before training that each has a picture for every frame."""

import logging
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl.data_backends.lerobot.episodes import LEAVE_OUT, Recorded
from vla_rl.data_backends.lerobot.files import Folder, open_table
from vla_rl.data_backends.lerobot.metadata import Metadata
from vla_rl.data_backends.lerobot.pictures import Clip, Embedded, Filmed
from vla_rl.data_backends.lerobot.video import AGAIN, Movie
from vla_rl.errors import UserError, unknown

log = logging.getLogger(__name__)


class _Header(NamedTuple):
    first: float
    last: float
    period: float
    frame_bytes: int


def short_name(key: str) -> str:
    return key.removeprefix("observation.").removeprefix("images.")


def choose_cameras(
    folder: Folder, metadata: Metadata, episodes: Sequence[Recorded], wanted: Sequence[str] | None
) -> list[str]:
    """The keys of the features that `data.cameras` stands for."""
    declared = [key for key, feature in metadata.features.items() if feature.get("dtype") in ("video", "image")]
    if wanted is not None:
        keys = [_named(name, declared) for name in wanted]
        if len(set(keys)) < len(keys):
            raise UserError(f"data.cameras=[{','.join(wanted)}] names a camera twice. Remove one.")
        return keys
    present = [key for key in declared if _has_files(folder, metadata, episodes, key)] or declared
    for key in declared:
        if key not in present:
            log.warning("%s declares the camera %s but has no files for it, so it is left out.", folder.root, key)
    return present


def find_clips(folder: Folder, metadata: Metadata, episodes: Sequence[Recorded], key: str) -> Sequence[Clip]:
    """One for each episode."""
    if metadata.features[key]["dtype"] == "image":
        starts = {table: _group_starts(table, key) for table in dict.fromkeys(one.table for one in episodes)}
        return [Embedded(episode.table, key, episode.rows, starts[episode.table]) for episode in episodes]
    if unlisted := [episode.index for episode in episodes if not metadata.lists_video(episode.index, key)]:
        raise UserError(
            f"{folder.root / 'meta/episodes'} lists no video of the camera '{short_name(key)}' for episode "
            f"{unlisted[0]}. Leave the camera out of data.cameras, or the episode out of data.episodes."
        )
    places = [tuple(metadata.video_places(episode.index, key)) for episode in episodes]
    distinct = list(dict.fromkeys(places))
    paths = {one: path for one, path in zip(distinct, folder.find_each(distinct), strict=True) if path}
    if len(paths) < len(distinct):
        lacking = next(place for place, one in enumerate(places) if one not in paths)
        whole = [str(episode.index) for episode, one in zip(episodes, places, strict=True) if one in paths]
        listed = ",".join(whole[:12]) + (",..." if len(whole) > 12 else "")
        choose = f" choose the episodes that have theirs with data.episodes=[{listed}]," if whole else ""
        raise UserError(
            f"Episode {episodes[lacking].index} has no video of the camera '{short_name(key)}': "
            f"{folder.root / places[lacking][0]} is missing ({len(episodes) - len(whole)} of {len(episodes)} episodes "
            f"lack it). Download the videos,{choose} or leave the camera out of data.cameras (data.cameras=[] is none)."
        )
    headers = {path: _header(path, metadata.fps) for path in paths.values()}
    return [
        _filmed(episode, paths[one], headers[paths[one]], *metadata.video_span(episode.index, key))
        for episode, one in zip(episodes, places, strict=True)
    ]


def _named(name: str, declared: Sequence[str]) -> str:
    exact = [key for key in declared if name in (key, short_name(key))]
    matches = [name] if name in declared else exact or [key for key in declared if key.endswith(f".{name}")]
    if not matches:
        raise unknown("camera in data.cameras", name, map(short_name, declared))
    if len(matches) > 1:
        raise UserError(f"data.cameras: '{name}' could be {' or '.join(matches)}. Give the full key.")
    return matches[0]


def _has_files(folder: Folder, metadata: Metadata, episodes: Sequence[Recorded], key: str) -> bool:
    if metadata.features[key]["dtype"] == "image":
        return any(_has_column(table, key) for table in dict.fromkeys(episode.table for episode in episodes))
    return folder.has_any(
        metadata.video_places(index, key)
        for index in chain((episode.index for episode in episodes), metadata.episodes)
        if metadata.lists_video(index, key)
    )


def _has_column(table: Path, key: str) -> bool:
    with open_table(table) as file:
        return key in file.schema_arrow.names


def _group_starts(table: Path, key: str) -> list[int]:
    with open_table(table) as file:
        if key not in file.schema_arrow.names:
            raise UserError(f"{table} has no column for the camera '{key}'. Leave the camera out of data.cameras.")
        return [0, *accumulate(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))]


def _header(path: Path, fps: float) -> _Header:
    with closing(Movie(path, fps)) as movie:
        return _Header(*movie.span(), movie.period, movie.frame_bytes)


def _filmed(episode: Recorded, path: Path, header: _Header, start: float, end: float) -> Filmed:
    stamps = episode.timestamps
    if (stalls := np.flatnonzero(np.diff(stamps) <= 0)).size:
        raise UserError(
            f"{episode.table}, episode {episode.index}: the timestamp does not rise at frame {stalls[0] + 1}, "
            f"so the frame cannot be found in the video. {LEAVE_OUT}"
        )
    # Timestamps that start above 0 mean either that the first rows were dropped, or that the clock was started
    # before the camera. The length of the episode's video tells which: only in the first case does it reach their end.
    filmed = min(end, header.last + header.period) - start
    times = start + stamps
    if stamps[0] < 0 or filmed < stamps[-1] + header.period - stamps[0] / 2:
        times -= stamps[0]
    if times[0] < header.first - header.period / 2 or times[-1] > header.last + header.period / 2:
        raise UserError(
            f"The video {path} is too short for episode {episode.index}, which needs frames from {times[0]:.3f} to "
            f"{times[-1]:.3f} s. It has them from {header.first:.3f} to {header.last:.3f} s. {AGAIN}"
        )
    return Filmed(path, times, header.frame_bytes)
