"""Checkpoints: `step-N/` holds torch.distributed.checkpoint shards, `state.json` and the run's `config.yaml`.

Tensors are keyed `model.<name>`, `optimizer.<name>.<moment>` and `reference.<name>`, whatever wrapped the model,
so a checkpoint loads on any number of ranks.
"""

import json
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from vla_rl.config.saved import CONFIG_FILE
from vla_rl.errors import UserError, one_line
from vla_rl.parallel.world import World
from vla_rl.trainers import atomic

FORMAT_VERSION = 1
STATE_FILE = "state.json"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def find_checkpoint(key: str, place: str) -> Path:
    """The checkpoint that `key=place` names: itself, or a run's latest."""
    path = Path(place).expanduser()
    if (path / STATE_FILE).is_file():
        return path
    if not list_checkpoints(path):
        raise UserError(f"{key}={place} has no checkpoint yet. Train it to its first save.")
    return list_checkpoints(path)[-1]


def run_of(checkpoint: Path) -> Path:
    return checkpoint.absolute().parent.parent


def read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = json.loads((checkpoint / STATE_FILE).read_text())
        version = state["format_version"]
        if version == FORMAT_VERSION and not isinstance(state.get("fitted"), dict):
            raise ValueError(f"{STATE_FILE} lacks 'fitted', the adapter's statistics")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(checkpoint, error) from error
    if version != FORMAT_VERSION:
        raise UserError(f"{checkpoint} has format {version}, and this vla_rl reads {FORMAT_VERSION}. Upgrade vla_rl.")
    return state


def save(run: Path, tensors: dict[str, Tensor], state: dict[str, Any], keep: int, world: World) -> None:
    """Each rank writes its own shards. Older checkpoints go only when the new one is whole."""
    path = run / "checkpoints" / f"step-{state['step']}"
    with world.together():
        if world.is_main:
            for leftover in path.parent.glob(f"{atomic.SCRATCH}*"):
                shutil.rmtree(leftover)
            scratch = atomic.begin_folder(path)
            shutil.copyfile(run / CONFIG_FILE, scratch / CONFIG_FILE)
            (scratch / STATE_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **state}, indent=1))
    try:
        with _quietly():
            dcp.save(tensors, checkpoint_id=atomic.scratch_for(path), no_dist=world.size == 1)
    except dcp.CheckpointException as error:
        raise UserError(f"Cannot write {path}: {_cause(error)}. Free some space, then run again.") from error
    with world.together():
        if world.is_main:
            atomic.publish_folder(path)
            for old in list_checkpoints(run)[:-keep] if keep else ():
                atomic.remove_folder(old)


def load(checkpoint: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place. Each rank reads its own shards, and none waits for another."""
    try:
        with _quietly():
            saved = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
            shapes = {key: getattr(entry, "size", None) for key, entry in saved.items()}
            wrong = [key for key, tensor in tensors.items() if shapes.get(key) != tensor.shape]
            wrong += [key for key in shapes if key.startswith("model.") and key not in tensors]
            if wrong:
                raise UserError(
                    f"{checkpoint} does not fit this model: {len(wrong)} tensors differ, such as {wrong[0]}. "
                    "Use the adapter and lora settings that it was trained with."
                )
            dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    except (dcp.CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(checkpoint, error) from error


def _damaged(checkpoint: Path, error: BaseException) -> UserError:
    return UserError(f"{checkpoint} is damaged: {_cause(error)}. Move it away to go on from the one before it.")


def _cause(error: BaseException) -> str:
    return one_line(next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
