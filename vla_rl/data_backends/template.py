"""What the model is asked: a row's prompt, with its choices, inside `data.template`."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from vla_rl.data_backends.columns import CHOICES, as_text, key_in, value_at
from vla_rl.errors import UserError

FIELD = re.compile(r"\{\{ *([^\W\d][\w. -]*?) *\}\}")
"""Two braces, since prompts are full of single ones, as in `\\boxed{answer}`."""
BARE_QUESTIONS = ("question", "problem")


def fields_of(template: str) -> list[str]:
    """The columns that it names, apart from the prompt."""
    return [name for name in FIELD.findall(template) if name != "prompt"]


def worded(template: str, prompt: Any, column: str | None, values: Mapping[str, Any]) -> Any:
    """`prompt`, from `column` if the row has one, with `template` in place of its last user message."""
    used = {key_in(values, name) or name for name in FIELD.findall(template)}
    if column in BARE_QUESTIONS and isinstance(prompt, str):
        choices = [_written(key, values[key]) for key in CHOICES if key not in used and key in values]
        prompt = "\n".join([prompt, *filter(None, choices)])
    if not template:
        return prompt
    if column and not used & {"prompt", column}:
        raise UserError(f"data.template leaves out the row's {column}. Write {{{{prompt}}}} where it belongs.")
    if not isinstance(prompt, list):
        return _filled(template, prompt, column, values)
    users = [at for at, message in enumerate(prompt) if isinstance(message, dict) and message.get("role") == "user"]
    if not users:
        raise UserError("there is no user message for data.template to word.")
    last = prompt[users[-1]]
    content = _filled(template, last.get("content"), column, values)
    return [*prompt[: users[-1]], last | {"content": content}, *prompt[users[-1] + 1 :]]


def _filled(template: str, content: Any, column: str | None, values: Mapping[str, Any]) -> Any:
    """Text, or a list of parts if `content` is one. A column's own text is never searched for fields."""
    if not isinstance(content, str | list):
        return content
    pieces: list[Any] = []
    for index, piece in enumerate(FIELD.split(template)):
        if index % 2 == 0:
            pieces.append(piece)
        elif piece == "prompt" or (column and key_in(values, piece) == column):
            pieces += content if isinstance(content, list) else [content]
        else:
            pieces.append(_written(piece, value_at(values, piece)))
    return [piece for piece in pieces if piece] if isinstance(content, list) else "".join(pieces).rstrip("\n")


def _written(name: str, value: Any) -> str:
    """A list of texts has one a line."""
    if value is None:
        return ""
    if name.lower() in CHOICES and isinstance(value, list | dict):
        return _choices(name, value)
    is_texts = isinstance(value, list) and all(isinstance(one, str) for one in value)
    return "\n".join(value) if is_texts else as_text(value)


def _choices(name: str, value: Any) -> str:
    """They get letters, unless they have labels or are only the letters in a picture."""
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            value = [{"label": label, "text": text} for label, text in zip(labels, texts, strict=True)]
        case dict() if all(len(key) == 1 for key in value):
            value = [{"label": label, "text": text} for label, text in value.items() if text is not None]
    if isinstance(value, list) and all(isinstance(one, dict) and {"label", "text"} <= one.keys() for one in value):
        return "\n".join(f"{one['label']}. {as_text(one['text'])}" for one in value)
    if not (isinstance(value, list) and all(isinstance(one, str | int | float) for one in value)):
        raise UserError(
            f"{name} must be a list of texts, or texts by letter, not {str(value)[:80]}. "
            f"If the model should not see it, set data.reward_columns=[{name}]."
        )
    items = list(map(as_text, value))
    if len(items) > len(ascii_uppercase):
        return "\n".join(items)
    pairs = list(zip(ascii_uppercase, items, strict=False))
    if all(letter == item for letter, item in pairs):
        return ""
    has_letters = all(re.match(rf"\(?{letter}[.):]", item) for letter, item in pairs)
    return "\n".join(item if has_letters else f"{letter}. {item}" for letter, item in pairs)
