"""LeRobot datasets built from the format's description, with none of the package's code.

Every value follows from its episode and frame, so a test can tell where a sample came from.
"""

import io
import json
import os
from fractions import Fraction
from itertools import groupby

import av
import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from vla_rl.data_backends.lerobot import LeRobotConfig, LeRobotData

FPS = 10
LENGTHS = (5, 7, 4, 6)
CAMERAS = ("top", "wrist")
TASKS = ("Lift the café's cup", "Put it down")
EPISODES_PER_FILE = {"data": 3, "top": 2, "wrist": 3}
"""In v3.0. With two files to a chunk, the cameras' files and chunks roll over at different episodes."""
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 1234\n"
CODECS = {
    "h264": ("libx264", {"g": "6", "bf": "2", "b_strategy": "0", "sc_threshold": "0", "threads": "1"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
}


def read(path, **settings):
    return LeRobotData(LeRobotConfig(path=str(path), **{"holdout": 0, **settings}))


def state(episode, frame):
    return [episode, frame, 0.25]


def action(episode, frame):
    return [100 + episode, frame / 8]


def instruction(episode, frame):
    """It changes within an episode."""
    return TASKS[(episode + (frame >= 3)) % 2]


def painted(camera, episode, frame):
    """64 x 64, with the three numbers in 16 black or white squares, which survive any codec."""
    number = CAMERAS.index(camera) << 14 | episode << 7 | frame
    bits = (number >> np.arange(16) & 1).reshape(4, 4).astype(np.uint8)
    return np.kron(bits * 255, np.ones((16, 16), np.uint8))[..., None].repeat(3, axis=2)


def unpainted(image):
    number = int((np.asarray(image)[8::16, 8::16, 1].ravel() > 127) @ (1 << np.arange(16)))
    return CAMERAS[number >> 14], number >> 7 & 127, number & 127


def write_video(path, frames, codec="h264", fps=FPS, **container):
    os.environ.setdefault("SVT_LOG", "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(CODECS[codec][0], rate=Fraction(fps), options=dict(CODECS[codec][1]))
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode(None))


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=3)


def build(root, version="v3.0", cameras=CAMERAS, codec="h264", lengths=LENGTHS, fps=FPS, robot="arm"):
    """`codec=None` embeds the pictures in the tables."""
    (root / "meta").mkdir(parents=True)
    rows = [
        {
            "observation.state": state(episode, frame),
            "action": action(episode, frame),
            "timestamp": float(np.float32(frame / fps)),
            "frame_index": frame,
            "episode_index": episode,
            "task_index": TASKS.index(instruction(episode, frame)),
            **{f"observation.images.{name}": _png(painted(name, episode, frame)) for name in cameras if not codec},
        }
        for episode, length in enumerate(lengths)
        for frame in range(length)
    ]
    episodes = [{"episode_index": index, "tasks": list(TASKS), "length": one} for index, one in enumerate(lengths)]
    paths = (_build_v3 if version == "v3.0" else _build_v2)(root, rows, episodes, cameras if codec else (), codec, fps)
    camera = {"dtype": "video" if codec else "image", "shape": [64, 64, 3], "info": {"video.codec": codec}}
    features = {f"observation.images.{name}": camera for name in cameras} | {
        "observation.state": {"dtype": "float32", "shape": [3], "names": ["x", "y", "grip"]},
        "action": {"dtype": "float32", "shape": [2], "names": ["dx", "dy"]},
    }
    info = {"codebase_version": version, "robot_type": robot, "fps": fps, "chunks_size": 2, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | paths, indent=2))
    return root


def _build_v2(root, rows, episodes, cameras, codec, fps):
    for index, group in groupby(rows, lambda row: row["episode_index"]):
        own, chunk, name = list(group), f"chunk-{index // 2:03d}", f"episode_{index:06d}"
        write_table(root / f"data/{chunk}/{name}.parquet", own)
        for camera in cameras:
            frames = [painted(camera, index, frame) for frame in range(len(own))]
            write_video(root / f"videos/{chunk}/observation.images.{camera}/{name}.mp4", frames, codec, fps)
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    for name, lines in (("episodes", episodes), ("tasks", tasks)):
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        (root / f"meta/{name}.jsonl").write_text(text, encoding="utf-8")
    return {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }


def _build_v3(root, rows, episodes, cameras, codec, fps):
    for part in ("data", *cameras):
        prefix = "data" if part == "data" else f"videos/observation.images.{part}"
        for number, group in groupby(rows, lambda row, part=part: row["episode_index"] // EPISODES_PER_FILE[part]):
            own, (chunk, file) = list(group), divmod(number, 2)
            path = root / prefix / f"chunk-{chunk:03d}/file-{file:03d}"
            if part == "data":
                write_table(path.with_suffix(".parquet"), own)
            else:
                frames = [painted(part, row["episode_index"], row["frame_index"]) for row in own]
                write_video(path.with_suffix(".mp4"), frames, codec, fps)
            for place, row in enumerate(own):
                entry = episodes[row["episode_index"]]
                entry |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
                if part != "data":
                    entry.setdefault(f"{prefix}/from_timestamp", place / fps)
                    entry[f"{prefix}/to_timestamp"] = (place + 1) / fps
    for file, start in enumerate(range(0, len(episodes), 3)):
        write_table(root / f"meta/episodes/chunk-000/file-{file:03d}.parquet", episodes[start : start + 3])
    write_table(root / "meta/tasks.parquet", [{"task_index": index, "task": TASKS[index]} for index in (1, 0)])
    return {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }


def _png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": "frame.png"}


def edit_info(root, change):
    """`change` alters the contents of info.json in place."""
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_rows(root, change, folder="data"):
    """`change` alters each row of the tables under `folder` in place."""
    for path in (root / folder).rglob("*.parquet"):
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
        for row in rows:
            change(row)
        write_table(path, rows)


def rename_feature(root, old, new):
    """A `new` of None removes it."""

    def change(values):
        value = values.pop(old)
        values.update({new: value} if new else {})

    edit_info(root, lambda info: change(info["features"]))
    edit_rows(root, change)


def assert_faithful(data, episodes=None, cameras=CAMERAS, lengths=LENGTHS):
    """The training tasks are every frame of `episodes`, in order, with all that `build` put there."""
    episodes = range(len(lengths)) if episodes is None else episodes
    frames = [(episode, frame) for episode in episodes for frame in range(lengths[episode])]
    for (episode, frame), task in zip(frames, data.training(), strict=True):
        ((observation, actions),) = task.demonstrations
        assert observation is task.observation
        assert observation.text == instruction(episode, frame)
        assert observation.state.tolist() == state(episode, frame)
        assert actions.tolist() == [action(episode, step) for step in range(frame, lengths[episode])]
        assert [unpainted(image) for image in observation.images] == [(name, episode, frame) for name in cameras]
