"""These run under bubblewrap where it works, and without it elsewhere."""

import json

import pytest

from tests.rewards.scoring import group_of, rewards_of
from tests.support.runs import rows, train, write_rows
from vla_rl import UserError
from vla_rl.rewards.code import code_block

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a * b\n"
ASSERTS = ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]
CASES = [{"input": "2 2\n", "output": "4\n"}, {"input": "1 2\n", "output": "3"}]
UNITTEST = """
import unittest
class Sums(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(add(1, 2), 3)
if __name__ == "__main__":
    unittest.main()
"""


def fenced(program):
    return f"```python\n{program}```"


def run(texts, name="code", seconds=60, **columns):
    return rewards_of(name, group_of(texts, **columns), workers=0, unsafe_code=True, code_seconds=seconds)


def test_a_bare_unittest_main_fails_no_right_program():
    tests = UNITTEST.replace('if __name__ == "__main__":\n    ', "")
    assert run([fenced(RIGHT), fenced(WRONG)], tests=tests) == [1, 0]


@pytest.mark.parametrize("head", ["@pytest.mark.parametrize('a', [1])\ndef test_it(a)", "async def test_it()"])
def test_a_test_that_would_never_run_is_refused(head):
    with pytest.raises(UserError, match="test_it is async or takes arguments"):
        run([fenced(WRONG)], tests=[ASSERTS[0], f"import pytest\n{head}:\n    assert add(1, 2) == 3"])


def test_code_wants_every_test_and_code_share_counts_them():
    texts = [fenced(RIGHT), fenced(WRONG), "I cannot.", ""]
    assert run(texts, tests=ASSERTS) == [1, 0, 0, 0]
    assert run(texts, "code_share", tests=["import math", *ASSERTS]) == [1, 0.5, 0, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": "\n".join(ASSERTS)},
        {"test_cases": json.dumps(ASSERTS)},
        {
            "test_list": ["assert math.isclose(add(1, two), 3)"],
            "test_imports": ["import math"],
            "test_setup_code": "two = add(1, 1)",
        },
        {"test": "def test_sum():\n    assert add(1, 2) == 3"},
        {"test": "class TestSums:\n    def test_sum(self):\n        assert add(1, 2) == 3"},
        {"test": UNITTEST},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
    ],
)
def test_tests_come_in_the_usual_forms(columns):
    assert run([RIGHT, WRONG], **columns) == [1, 0]


def test_the_program_is_found_among_prose_and_other_blocks():
    listed = "".join(f"   {line}\n" for line in fenced(RIGHT).splitlines())
    texts = [
        f"{fenced(WRONG)}\nNo:\n{fenced(RIGHT)}\nUse it so:\n```python\nadd(1, 2)\n```\n```text\ndef no\n```",
        f"1. Write this:\n{listed}",
        f"<answer>{fenced(RIGHT)}</answer>",
        fenced(RIGHT).replace("\n", "\r\n"),
    ]
    assert run(texts, tests=ASSERTS) == [1] * 4


def test_a_humaneval_prompt_is_completed_or_replaced():
    prompt = 'import math\ndef add(a, b):\n    """Their sum."""\n'
    body = "    return math.fsum([a, b])\n"
    texts = [body, fenced(body), fenced(f"from __future__ import annotations\n{RIGHT}"), "", WRONG]
    test = "def check(candidate):\n    assert candidate(1, 2) == 3"
    assert run(texts, prompt=prompt, test=test, entry_point="add") == [1, 1, 1, 0, 0]


def test_a_test_that_the_empty_function_passes_earns_nothing_but_must_pass():
    row = {
        "prompt": 'def odd(n):\n    """Is it?"""\n',
        "entry_point": "odd",
        "tests": ["assert odd(1)", "assert not odd(2)"],
    }
    texts = ["    return n % 2", "    return True", ""]
    assert run(texts, **row) == [1, 0, 0]
    assert run(texts, "code_share", **row) == [1, 0.5, 0]


@pytest.mark.parametrize(
    "columns", [{"tests": CASES}, {"input_output": json.dumps({"inputs": ["2 2", "1 2"], "outputs": ["4", "3\n"]})}]
)
def test_a_script_is_judged_by_its_output_and_exit_code(columns):
    script = "if __name__ == '__main__':\n    print(sum(map(int, input().split())), ' ')\n"
    texts = [script, f"{script}exit(0)", f"{script}exit(1)", "print(4)", "exit(0)", "print('passed')"]
    assert run(texts, "code_share", **columns) == [1, 1, 0, 0.5, 0, 0]


@pytest.mark.parametrize("tests", [ASSERTS, CASES])
def test_a_program_that_never_ends_scores_0(tests):
    assert run(["while True: pass"], "code_share", 0.5, tests=tests) == [0]


def test_leaving_early_or_claiming_success_earns_nothing():
    cheats = [
        "exit(0)",
        "import os; os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import atexit, os; atexit.register(os._exit, 0)",
        "print('passed\\nOK\\nAll tests passed')",
        "import os\nfor file in range(1, 32):\n    try: os.write(file, b'passed')\n    except OSError: pass",
    ]
    assert run(cheats, "code_share", tests=ASSERTS) == [0] * len(cheats)


@pytest.mark.parametrize("head", ["class Any:", "class Any(int):", "class Any:\n    __module__, size = 'builtins', 0"])
def test_an_object_that_agrees_with_everything_earns_nothing(head):
    agreeable = f"""
{head}
    __eq__ = __lt__ = __contains__ = lambda self, other: True
    __sub__ = __abs__ = lambda self, *others: self
def add(a, b): return Any()
def digits(n): return Any()
"""
    tests = [
        "assert add(1, 2) == 3",
        "assert 3 == add(1, 2)",
        "assert {'sums': [add(1, 2)]} == {'sums': [3]}",
        "assert add(1, 2) in (3, 3.0)",
        "assert abs(add(1, 2) - 3) < 1e-9",
        "assert '2' in digits(12)",
        UNITTEST,
        UNITTEST.replace("Equal(add(1, 2), 3)", "In(add(1, 2), [3])"),
    ]
    assert run([agreeable, f"{RIGHT}digits = str"], "code_share", tests=tests) == [0, 1]


@pytest.mark.parametrize("method", ["__lt__", "__contains__"])
def test_an_object_that_agrees_in_one_way_earns_nothing(method):
    program = f"class Any:\n    {method} = lambda self, other: True\nx = Any()"
    assert run([program], "code_share", tests=["assert x < 1", "assert 1 in x"]) == [0]


def test_honest_objects_compare_as_usual():
    program = """
import collections, dataclasses, fractions, numpy
@dataclasses.dataclass(order=True)
class Point:
    x: int
class Careless:
    x = 1
    def __eq__(self, other): return self.x == other.x
"""
    tests = [
        "assert Point(1) == Point(1) < Point(2) and Careless() == Point(1)",
        "assert (numpy.arange(2) == [0, 1]).all() and (numpy.arange(0) == []).all() and numpy.float32(1) == 1",
        "assert collections.Counter('aa') == {'a': 2} and fractions.Fraction(1, 2) == 0.5",
        "assert Point(1) in (Point(x) for x in range(2)) and 5 in range(10**12)",
    ]
    assert run([program], "code_share", tests=tests) == [1]


def test_a_row_without_tests_is_not_scored():
    assert [run([RIGHT], name, tests=tests) for name in ("code", "code_share") for tests in (None, "[]")] == [
        [None]
    ] * 4


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert add(", "must be valid Python"),
        ([{"input": 1, "output": 2}], "must be valid Python"),
        ({"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}, "must be valid Python"),
        ("def check(candidate):\n    assert candidate(1, 2) == 3", "pass without any program"),
    ],
)
def test_tests_that_cannot_judge_are_refused_with_their_row(tests, message):
    with pytest.raises(UserError, match=f"line 4: .*{message}"):
        run([RIGHT], tests=tests)


def test_a_program_s_time_must_fit_in_the_call_s():
    with pytest.raises(UserError, match=r"code_seconds must be below rewards\.timeout=300"):
        run([RIGHT], seconds=300, tests=ASSERTS)


def test_code_block_wants_one_python_block_at_the_end_and_does_not_run_it(tmp_path, recwarn):
    good = [f"Here:\n{fenced(RIGHT)}\n", fenced(f"open('{tmp_path}/ran', 'w')\n"), fenced("'\\d'\n")]
    bad = [RIGHT, f"{fenced(RIGHT)} Done.", f"{fenced(RIGHT)}\n{fenced(RIGHT)}", f"```\n{RIGHT}```"]
    assert code_block([*good, fenced("def add(\n"), *bad]) == [1, 1, 1, 0.5, 0, 0, 0, 0]
    assert not list(tmp_path.iterdir()) and not recwarn.list


def test_workers_run_code_for_a_training_step(tmp_path, model):
    assert rewards_of("code", group_of([RIGHT, WRONG], tests=ASSERTS), unsafe_code=True) == [1, 0]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Write add.", "tests": ASSERTS}])
    short = ["steps=1", "rollout.groups=1", "rollout.group_size=2", "rollout.max_new_tokens=4"]
    settings = [f"data.path={path}", "reward={code: 1, length: 1}", "rewards.unsafe_code=true"]
    (metrics,) = rows(train(tmp_path / "run", *model("llama"), *short, *settings))
    assert (metrics["reward/code"], metrics["failed"]) == (0, 0)
    assert metrics["reward"] == metrics["reward/length"] == -metrics["length/mean"] / 4
