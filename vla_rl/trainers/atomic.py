"""Files and folders that are either complete or absent, whenever the process is killed."""

import os
import shutil
from pathlib import Path

SCRATCH = ".partial-"


def scratch_for(path: Path) -> Path:
    return path.with_name(SCRATCH + path.name)


def write_file(path: Path, text: str) -> None:
    scratch_for(path).write_text(text, encoding="utf-8")
    _sync(scratch_for(path))
    scratch_for(path).replace(path)


def begin_folder(path: Path) -> Path:
    """An empty scratch folder, for `publish_folder` to turn into `path`."""
    if scratch_for(path).exists():
        shutil.rmtree(scratch_for(path))
    scratch_for(path).mkdir(parents=True)
    return scratch_for(path)


def publish_folder(path: Path) -> None:
    for file in (*scratch_for(path).rglob("*"), scratch_for(path)):
        _sync(file)
    if path.exists():
        remove_folder(path)
    scratch_for(path).rename(path)
    _sync(path.parent)


def remove_folder(path: Path) -> None:
    doomed = path.with_name(f"{SCRATCH}old-{path.name}")
    if doomed.exists():
        shutil.rmtree(doomed)
    shutil.rmtree(path.rename(doomed))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
