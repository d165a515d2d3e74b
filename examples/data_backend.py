"""A custom data backend: pictures in one folder per class, such as pets/cat/1.png.

vla-rl train adapter=vlm data=examples/data_backend.py:ImageFolder data.root=pets lora.rank=16
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from vla_rl import DataBackend, DataConfig, Observation, Task, UserError


@dataclass
class FolderConfig(DataConfig):
    root: str = "."
    held_out_every: int = 5


class Pictures(Sequence):
    """A picture is opened only when its task is drawn."""

    def __init__(self, paths, question):
        self.paths, self.question = paths, question

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if isinstance(index, slice):
            return Pictures(self.paths[index], self.question)
        path = self.paths[index]
        seen, answer = Observation.ask(self.question, [Image.open(path).convert("RGB")]), path.parent.name
        return Task(str(path), seen, columns={"answer": answer}, demonstrations=[(seen, answer)])


class ImageFolder(DataBackend):
    Config = FolderConfig
    default_reward = "exact_match"

    def __init__(self, config):
        super().__init__(config)
        paths = sorted(path for path in Path(config.root).glob("*/*") if path.suffix.lower() in (".png", ".jpg"))
        if not paths:
            raise UserError(f"data.root={config.root} has no folders of .png or .jpg files.")
        self.question = f"Which is it: {', '.join(sorted({path.parent.name for path in paths}))}?"
        self.held = paths[:: config.held_out_every]
        self.rest = sorted(set(paths) - set(self.held))

    def training(self):
        return Pictures(self.rest, self.question)

    def held_out(self):
        return Pictures(self.held, self.question)
