import math

import pytest

from tests.rewards.scoring import group_of, rewards_of
from vla_rl import UserError


def reply(answer, thought="The door is ahead."):
    return f"<think>{thought}</think><answer>{answer}</answer>"


def test_the_action_must_be_the_answer_s_only_words():
    right = [reply("Turn left."), reply("[1, 0] turn_left")]
    wrong = [reply("turn left or right"), reply("left"), reply("stop", "turn left"), "turn left"]
    assert rewards_of("action_match", group_of(right + wrong, action="turn_left")) == [1, 1, 0, 0, 0, 0]


def test_a_numbered_action_keeps_its_sign():
    assert rewards_of("action_match", group_of([reply("-1"), reply("1")], action=-1)) == [1, 0]


@pytest.mark.parametrize(
    ("answer", "truth", "expected"),
    [
        ("go [6, 8]", [3, 4], 1),
        ("[1, 0]", [1, 1], math.sqrt(0.5)),
        ("[-3e-1, -0.4]", "[3, 4]", -1),
        ("[0, 0]", [0, 0], 1),
        ("[0, 0]", [1, 0], 0),
        ("[1, 0]", [0, 0], 0),
        ("[1e300, 0]", [1, 0], 1),
        ("[1, 0]", None, None),
        *(
            (broken, [1, 0], -1)
            for broken in ("go", "[]", "[1, 0, 0]", "[1, 0] [1, 0]", "[nan, 0]", "[inf, 0]", "[a, b]")
        ),
    ],
)
def test_velocity_cosine(answer, truth, expected):
    assert rewards_of("velocity_cosine", group_of([reply(answer)], velocity=truth)) == [pytest.approx(expected)]


@pytest.mark.parametrize("truth", ["fast", [1, math.nan], [], 3])
def test_a_row_s_bad_velocity_is_refused(truth):
    with pytest.raises(UserError, match="line 4: velocity must be a list of finite numbers"):
        rewards_of("velocity_cosine", group_of([reply("[1, 0]")], velocity=truth))


def test_reason_then_act_adds_three_parts_and_never_reads_the_prompt():
    best = reply("forward [2, 0]")
    texts = [best, reply("stop [2, 0]"), reply("forward [0, 1]"), "<answer>forward [3, 4]</answer>", ""]
    group = group_of(texts, prompt=f"Answer like this: {best}", action="forward", velocity=[1, 0])
    assert rewards_of("reason_then_act", group) == pytest.approx([3, 2, 2, 1.6, -1])
