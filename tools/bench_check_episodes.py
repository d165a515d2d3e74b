"""CPU time and peak memory of `vla-rl check-data` on LeRobot datasets of growing size. Linux only.

python tools/bench_check_episodes.py [EPISODES ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from tests.support.datasets import FPS, write_table, write_video

FRAMES, WIDTH, CAMERA = 100, 14, "observation.images.top"
PER_FILE = {"v2.1": 1, "v3.0": 250}


def table(first, count):
    values = np.random.default_rng(first).normal(size=count * FRAMES * WIDTH).astype(np.float32)
    vectors = pyarrow.FixedSizeListArray.from_arrays(values, WIDTH)
    episodes, frames = np.divmod(np.arange(count * FRAMES), FRAMES)
    indices = {"episode_index": first + episodes, "frame_index": frames, "task_index": frames * 0}
    return pyarrow.table({"action": vectors, "observation.state": vectors, "timestamp": frames / FPS} | indices)


def build(root, version, count):
    """Every video is a link to one file."""
    size, entries = PER_FILE[version], []
    write_video(root / "0.mp4", [np.full((16, 16, 3), frame % 256, np.uint8) for frame in range(size * FRAMES)])
    (root / "meta").mkdir()
    for file, first in enumerate(range(0, count, size)):
        pyarrow.parquet.write_table(table(first, size), root / f"{file}.parquet")
        if file:
            os.link(root / "0.mp4", root / f"{file}.mp4")
        for place in range(min(size, count - first)):
            where = {"chunk_index": 0, "file_index": file}
            span = {"from_timestamp": place * FRAMES / FPS, "to_timestamp": (place + 1) * FRAMES / FPS}
            shared = {f"data/{key}": value for key, value in where.items()}
            shared |= {f"videos/{CAMERA}/{key}": value for key, value in (where | span).items()}
            entries.append({"episode_index": first + place, "length": FRAMES} | (shared if size > 1 else {}))
    for name, rows in (("episodes", entries), ("tasks", [{"task_index": 0, "task": "Wave"}])):
        if version == "v3.0":
            write_table(root / f"meta/{name}{'/chunk-000/file-000' * (name == 'episodes')}.parquet", rows)
        else:
            (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    name = "{file_index}" if version == "v3.0" else "{episode_index}"
    features = {"action": {}, "observation.state": {}, CAMERA: {"dtype": "video"}}
    info = {"codebase_version": version, "fps": FPS, "data_path": f"{name}.parquet", "video_path": f"{name}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))


def measure(root):
    # The child reads its own peak: the one that the parent is told includes what the parent held at the fork.
    code = "import sys, vla_rl.cli; code = vla_rl.cli.main(); print(open('/proc/self/status').read()); sys.exit(code)"
    before = sum(os.times()[2:4])
    out = subprocess.check_output([sys.executable, "-c", code, "check-data", f"data.path={root}"], text=True)
    found, peak = json.loads(out.partition("\n")[0]), int(out.partition("VmHWM:")[2].split()[0])
    return f"{found['frames']:,} frames, {sum(os.times()[2:4]) - before:.1f} s of CPU, {peak * 1024 / 1e6:.0f} MB"


if __name__ == "__main__":
    for version in PER_FILE:
        for count in map(int, sys.argv[1:] or [1000, 10_000]):
            with tempfile.TemporaryDirectory() as folder:
                build(Path(folder), version, count)
                print(f"{version}, {count:,} episodes: {measure(folder)}", flush=True)
