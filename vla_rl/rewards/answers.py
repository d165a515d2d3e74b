"""Rewards that read a completion's answer. They have TRL's form, as a user's own do."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from vla_rl.records import message_text

# A dash after a word or number, as in "10-12", is no sign.
NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}\b)?"
)
WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
WORD = re.compile(rf"\b({'|'.join(WORDS)})\b")
_BLOCK = r"\s*<{0}>(?!\s*</{0}>)(?:(?!</?(?:think|answer)>).)+</{0}>\s*"
THINK_THEN_ANSWER = re.compile(_BLOCK.format("think") + _BLOCK.format("answer"), re.DOTALL)


def completion_text(completion: Any) -> str:
    return completion if isinstance(completion, str) else message_text(completion[-1])


def final_answer(text: str) -> str:
    """What is in the last `<answer>` block or `\\boxed{}`, or after `####`. Otherwise, all of the text."""
    if blocks := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        text = blocks[-1]
    if "\\boxed{" in text:
        inside, depth = text.rpartition("\\boxed{")[2], 1
        for index, character in enumerate(inside):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                return inside[:index]
    return text.rpartition("####")[2]


def last_number(text: str) -> Decimal | None:
    """The last number in digits or, failing that, the last of the words zero to twelve."""
    text = final_answer(text).lower().replace("\N{MINUS SIGN}", "-")
    if numbers := NUMBER.findall(text):
        return Decimal(re.sub("[,$]", "", numbers[-1]))
    words = WORD.findall(text)
    return Decimal(WORDS.index(words[-1])) if words else None


def _truths(answer: Sequence[Any] | None, solution: Sequence[Any] | None) -> list[str | None]:
    pairs = zip(answer or solution or [], solution or answer or [], strict=True)
    return [next((str(truth) for truth in pair if truth is not None), None) for pair in pairs]


def exact_match(
    completions: Sequence[Any], answer: Sequence[Any] | None = None, solution: Sequence[Any] | None = None
) -> list[float | None]:
    """1 if the final answer is the row's, apart from case, spacing and a closing full stop."""

    def plain(text: str) -> str:
        return " ".join(final_answer(text).casefold().split()).removesuffix(".")

    pairs = zip(map(completion_text, completions), _truths(answer, solution), strict=True)
    return [None if truth is None else float(plain(text) == plain(truth)) for text, truth in pairs]


def number(
    completions: Sequence[Any], answer: Sequence[Any] | None = None, solution: Sequence[Any] | None = None
) -> list[float | None]:
    """1 if the last number in the final answer is the row's. A row whose answer has no number is not scored."""
    truths = [last_number(truth or "") for truth in _truths(answer, solution)]
    pairs = zip(map(completion_text, completions), truths, strict=True)
    return [None if truth is None else float(last_number(text) == truth) for text, truth in pairs]


def think_then_answer(completions: Sequence[Any]) -> list[float]:
    """1 for one `<think>` block and then one `<answer>` block, neither empty, and nothing else."""
    return [float(bool(THINK_THEN_ANSWER.fullmatch(completion_text(completion)))) for completion in completions]


for _function in (exact_match, number):
    _function.needs_one_of = ("answer", "solution")  # type: ignore[attr-defined]
