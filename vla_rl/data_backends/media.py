"""Images and videos as rows give them: a path, a data URL, or `{"bytes": ..., "path": ...}`."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vla_rl.errors import UserError, one_line
from vla_rl.records import Video

Source = Path | bytes

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".mp4", ".mov", ".webm", ".mkv", ".wav")


def locate(value: Any, folder: Path) -> Source:
    """An existing file, or the encoded bytes."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise UserError(f"an image or video must be a path or hold bytes, not {str(value)[:80]}.")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except ValueError as error:
            raise UserError(f"a data URL is not valid base64: {error}.") from error
    if value.startswith(("http://", "https://")):
        raise UserError(f"URLs are not fetched: {value[:200]}. Download the file and give its path.")
    path = folder / os.path.expanduser(value.removeprefix("file://"))
    if not os.path.isfile(path):
        raise UserError(f"there is no file {str(path)[:300]}. Paths in a data file are relative to that file.")
    return path


def looks_like_media(column: str, value: Any, folder: Path) -> bool:
    """Bytes, a media file that exists, or under a column that is named for media, any media file's name or URL."""
    if isinstance(value, list):
        return bool(value) and looks_like_media(column, value[0], folder)
    if isinstance(value, dict):
        return any(looks_like_media(column, value.get(key), folder) for key in ("bytes", "path", "url"))
    if not isinstance(value, str):
        return isinstance(value, bytes)
    is_url, is_named = value.startswith(("http://", "https://")), value.lower().endswith(SUFFIXES)
    if re.search("image|img|picture|photo|video|frame|screenshot", column.lower()):
        return is_url or is_named or value.startswith("data:")
    return value.startswith("data:image/") or (is_named and (is_url or os.path.isfile(folder / value)))


def _name(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "held in the row"


def load_image(source: Source) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot decode the image {_name(source)}: {one_line(error)}") from error
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_video(source: Source | list[Source], fps: float, max_frames: int) -> Video:
    """A file at `fps` frames a second, or fewer to stay within `max_frames`; or a list of frames as it is."""
    if isinstance(source, list):
        return Video([load_image(frame) for frame in source], fps)
    import av

    frames: list[Image.Image] = []
    try:
        # A file object, so that a playlist cannot send the decoder to other files or hosts.
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file, av.open(file, "r") as movie:
            stream = movie.streams.video[0]
            native = float(stream.average_rate or stream.guessed_rate or fps)
            fps = min(fps, native)
            first = None
            for index, frame in enumerate(movie.decode(stream)):
                time = index / native if frame.time is None else frame.time
                first = time if first is None else first
                if len(frames) == max_frames and time - first >= max_frames / fps - 1e-6:
                    frames, fps = frames[::2], fps / 2
                if time - first >= len(frames) / fps - 1e-6:
                    frames.append(frame.to_image())
    except (av.FFmpegError, OSError, IndexError) as error:
        raise UserError(f"cannot decode the video {_name(source)}: {one_line(error)}") from error
    if not frames:
        raise UserError(f"the video {_name(source)} has no frames.")
    return Video(frames, fps)
