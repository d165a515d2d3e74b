"""Rewards for Python code, by its tests."""

import ast
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vla_rl.errors import UserError
from vla_rl.rewards.answers import completion_text
from vla_rl.rewards.functions import Setup
from vla_rl.rewards.sandbox import Sandbox

TEST_COLUMNS = ("tests", "test_cases", "test_list", "test", "input_output")
SETUP_COLUMNS = ("test_imports", "test_setup_code")
BLOCK = re.compile(r"^[ \t]*```(\w*)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


def code(completions: Sequence[Any], reward_setup: Setup, **columns: Any) -> list[float | None]:
    """1 if the reply's code passes all of the row's tests."""
    return [None if one is None else float(all(one)) for one in _verdicts(completions, reward_setup, columns)]


def code_share(completions: Sequence[Any], reward_setup: Setup, **columns: Any) -> list[float | None]:
    """The share of them that it passes."""
    verdicts = (one and list(one) for one in _verdicts(completions, reward_setup, columns))
    return [sum(one) / len(one) if one else None for one in verdicts]


def code_block(completions: Sequence[Any]) -> list[float]:
    """1 if the reply ends with its only code block, 0.5 if that is not valid Python, and otherwise 0."""
    rewards = []
    for text in map(completion_text, completions):
        block = BLOCK.search(text)
        is_alone = block and block[1] == "python" and text.count("```") == 2 and not text[block.end() :].strip()
        rewards.append(0.5 + 0.5 * _parses(block[2]) if block and is_alone else 0.0)
    return rewards


def program_in(text: str) -> str:
    """The last Python block that defines something, or the last one, or all of the text."""
    blocks = [body for language, body in BLOCK.findall(text) if language.lower() in ("python", "python3", "py", "")]
    defining = [body for body in blocks if re.search(r"^\s*(def|class) ", body, re.MULTILINE)]
    return (defining or blocks or [text])[-1]


def _parses(source: str) -> bool:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _verdicts(completions: Sequence[Any], setup: Setup, columns: dict[str, Any]) -> Iterator[Iterator[bool] | None]:
    """For each completion, whether it passes each test. None for a row without tests."""
    for index, completion in enumerate(completions):
        row = {name: values[index] for name, values in columns.items() if isinstance(values, list)}
        tests, program = _tests(row), program_in(completion_text(completion))
        if not tests:
            yield None
        elif isinstance(tests[0], dict):
            yield _by_output(Sandbox.of(setup.settings), program, tests)
        else:
            yield _by_asserts(Sandbox.of(setup.settings), program, tests, row)


def _tests(row: dict[str, Any]) -> list[Any]:
    """Pieces of Python, or objects with `input` and `output`."""
    name, tests = next(((name, row[name]) for name in TEST_COLUMNS if row.get(name)), ("", []))
    if isinstance(tests, str):
        try:
            tests = json.loads(tests)
        except ValueError:
            tests = [tests]
    if (
        isinstance(tests, dict)
        and not tests.get("fn_name")
        and all(isinstance(tests.get(key), list) for key in ("inputs", "outputs"))
    ):
        tests = [{"input": given, "output": due} for given, due in zip(tests["inputs"], tests["outputs"], strict=True)]
    if isinstance(tests, list):
        if all(
            isinstance(one, dict) and all(isinstance(one.get(key), str) for key in ("input", "output")) for one in tests
        ):
            return tests
        if all(isinstance(one, str) and _parses(one) for one in tests):
            return tests
    raise UserError(
        f"{name} must be valid Python, a list of such, or a list of input and output texts: {str(tests)[:80]}"
    )


def _by_output(sandbox: Sandbox, program: str, cases: Sequence[dict[str, str]]) -> Iterator[bool]:
    """After one case has used up the time, the others count as failed."""
    late = False
    for case in cases:
        ran = None if late else sandbox.run(program, given=case["input"])
        late = ran is None or ran.late
        yield bool(ran and ran.code == 0 and _lines(ran.output) == _lines(case["output"]))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _by_asserts(sandbox: Sandbox, program: str, tests: Sequence[str], row: dict[str, Any]) -> Iterator[bool]:
    """Tests that pass without any program, such as imports, must pass but earn nothing."""
    prelude = ""
    if entry := row.get("entry_point"):
        tests = [f"{one}\ncheck({entry})" if re.search(r"^def check\(", one, re.MULTILINE) else one for one in tests]
        if isinstance(prompt := row.get("prompts"), str) and f"def {entry}(" in prompt and _parses(prompt):
            prelude = f"{prompt}\n"  # As in HumanEval: imports, helpers and the function's head.
    setups = [row.get(name) or [] for name in SETUP_COLUMNS]
    tests = (*(line for lines in setups for line in ([lines] if isinstance(lines, str) else lines)), *tests)
    is_setup = [place < len(tests) - len(_tests(row)) for place in range(len(tests))]
    idle = _passed_by(sandbox, prelude, tests)
    counted = [place for place in range(len(tests)) if not (idle[place] or is_setup[place])]
    if not counted:
        raise UserError("its tests pass without any program. They need an assert that runs, or an entry_point.")
    passed = sandbox.run(prelude + program, tests).passed
    return (passed[place] for place in counted)


@functools.lru_cache(1024)
def _passed_by(sandbox: Sandbox, program: str, tests: tuple[str, ...]) -> Sequence[bool]:
    return sandbox.run(program, tests).passed


for _function in (code, code_share):
    vars(_function).update(
        needs_one_of=TEST_COLUMNS, per_sample=True, check_setup=lambda setup: Sandbox.of(setup.settings)
    )
