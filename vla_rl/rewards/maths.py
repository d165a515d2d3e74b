"""The reward for a mathematically equal answer, by math-verify."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import math_verify

from vla_rl.rewards.answers import boxed, completion_text, final_answer, truths_of
from vla_rl.rewards.functions import Setup

IN_LATEX = re.compile(r"\\(text|mathrm|mbox|begin|end)\w*\{[^}]*\}|\\[a-zA-Z]+")
DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]")
# As LaTeX, "It is 7" would be a product, "A: 7" a quotient, and "2 9" a sum.
PROSE = re.compile(r"[a-zA-Z]{3}|\b[a-zA-Z]{2},? +\w|[a-zA-Z]: |\d +\d|\n")
WITH_UNIT = re.compile(r"(?:\\?\$)?(-?\d[\d,.]*) +[a-zA-Z]{3,}(?: [a-zA-Z ]*[a-zA-Z]{3})?")
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
ENDS_IN_LATEX = re.compile(r"(?<!\S)\S*\\[a-zA-Z]\S*$")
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
        right = [parsed for truth in truths if (parsed := _parse(truth, seconds))]
        given = _parse(completion_text(completion), seconds)
        same = (math_verify.verify(one, given, _places(one), timeout_seconds=seconds) for one in right)
        rewards.append(float(any(same)) if right else None)
    return rewards


def _parse(text: str, seconds: int) -> list[Any]:
    """math-verify reads LaTeX only between delimiters, and in prose it looks for the answer itself."""
    whole = final_answer(text)
    final = whole.strip().removesuffix(".")
    if with_unit := WITH_UNIT.fullmatch(final):
        scale = SCALES.get(final.split()[1].lower())
        final = with_unit[1] + (f"\\times 10^{{{scale}}}" if scale else "")
    if SCIENTIFIC.fullmatch(final):
        final = f"{Decimal(final):f}"
    if whole == boxed(text):
        final = f"\\boxed{{{final}}}"
    elif not DELIMITER.search(final):
        is_prose = len(final.split()) > 1 and PROSE.search(IN_LATEX.sub("*", final))
        final = ENDS_IN_LATEX.sub(r"$\g<0>$", final) if is_prose else f"\\boxed{{{final}}}"
    return math_verify.parse(final, parsing_timeout=seconds)


def _places(truth: Sequence[Any]) -> int:
    """Decimals are rounded before they are compared: to 6 places, or to 3 digits of a smaller answer."""
    size = abs(float(truth[0])) if getattr(truth[0], "is_Number", False) else 0
    return max(6, 2 - math.floor(math.log10(size))) if 0 < size < 1 else 6


vars(equal_maths).update(needs_one_of=("answer", "solution"), per_sample=True)
