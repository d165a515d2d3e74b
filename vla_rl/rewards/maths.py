"""The reward for a mathematically equal answer, by math-verify."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import math_verify

from vla_rl.rewards.answers import completion_text, final_answer, truths_of
from vla_rl.rewards.functions import Setup

IN_LATEX = re.compile(r"\\(text|mathrm|mbox|begin|end)\w*\{[^}]*\}|\\[a-zA-Z]+")
PROSE = re.compile(r"[a-zA-Z]{3}|(?<!\\)\$|\\[(\[]|\n")
SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?e[-+]?\d{1,3}")


def equal_maths(
    completions: Sequence[Any],
    reward_setup: Setup,
    answer: Sequence[Any] | None = None,
    solution: Sequence[Any] | None = None,
) -> list[float | None]:
    """1 if the final answer equals the row's as a number, expression, set or interval.

    A row is not scored unless its own answer can be read.
    """
    seconds, rewards = reward_setup.settings.math_seconds, list[float | None]()
    for completion, truths in zip(completions, truths_of(answer, solution), strict=True):
        right = [parsed for truth in truths if (parsed := _parse(truth, seconds, is_truth=True))]
        given = _parse(completion_text(completion), seconds, is_truth=False)
        same = (math_verify.verify(one, given, timeout_seconds=seconds) for one in right)
        rewards.append(float(any(same)) if right else None)
    return rewards


def _parse(text: str, seconds: int, is_truth: bool) -> list[Any]:
    """math-verify reads LaTeX only between delimiters, and in prose it looks for the answer itself."""
    final = final_answer(text).strip()
    if SCIENTIFIC.fullmatch(final):
        final = f"{Decimal(final):f}"
    is_bare = f"\\boxed{{{final_answer(text)}}}" in text or not PROSE.search(IN_LATEX.sub("", final))
    attempts = [f"\\boxed{{{final}}}"] if is_bare else [final]
    if is_truth and not is_bare and not re.search(r"\s|\$", final):
        attempts.insert(0, f"\\boxed{{{final}}}")
    return next(filter(None, (math_verify.parse(one, parsing_timeout=seconds) for one in attempts)), [])


vars(equal_maths).update(needs_one_of=("answer", "solution"), per_sample=True)
