"""The reward for finding a box in an image."""

import re
from collections.abc import Sequence
from typing import Any

from vla_rl.rewards.answers import completion_text, final_answer

Size = tuple[int, int]

_NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"
BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}\)?,\s*\(?{_NUMBER},{_NUMBER}[\])]")


def box_iou(
    completions: Sequence[Any],
    box: Sequence[Sequence[float] | None],
    image_sizes: Sequence[Sequence[Size]],
    model_image_sizes: Sequence[Sequence[Size]] | None = None,
) -> list[float | None]:
    """Intersection over union of the last `[x1, y1, x2, y2]` in the answer with the row's `box`.

    `box` is in pixels of the row's first image. Where the adapter says that its model answers in pixels of a
    resized image, the answer is scaled back.
    """
    rewards: list[float | None] = []
    for completion, truth, sizes, seen in zip(
        completions, box, image_sizes, model_image_sizes or image_sizes, strict=True
    ):
        found = BOX.findall(final_answer(completion_text(completion)))
        if truth is None or not found:
            rewards.append(None if truth is None else 0.0)
            continue
        scale = [real / resized for real, resized in zip(sizes[0], seen[0], strict=True)]
        rewards.append(_iou([float(value) * scale[axis % 2] for axis, value in enumerate(found[-1])], truth))
    return rewards


def _iou(a: Sequence[float], b: Sequence[float]) -> float:
    def area(x1: float, y1: float, x2: float, y2: float) -> float:
        return max(0.0, x2 - x1) * max(0.0, y2 - y1)

    shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    return shared and shared / (area(*a) + area(*b) - shared)
