import math

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.runs import policy_for
from vla_rl import Decision, Observation, Task, UserError
from vla_rl.config.schema import RewardsConfig
from vla_rl.records import Episode, Group, Reply
from vla_rl.rewards.answers import exact_match, number, think_then_answer
from vla_rl.rewards.calling import Rewards
from vla_rl.rewards.functions import Setup

SETUP = Setup(RewardsConfig())


def group_of(texts, observation=None, **columns):
    replies = [Reply(text) for text in texts]
    for reply in replies:
        reply.token_ids = tuple(reply.encode())
    task = Task("rows.jsonl, line 4", observation or Observation.ask("Q"), {"prompt": "Q"} | columns)
    return Group(task, 0, [Episode([Decision(None, reply, 1)]) for reply in replies])


@pytest.fixture
def scored(monkeypatch):
    def score(group, *functions, weights=(1.0, 1.0)):
        monkeypatch.setattr("vla_rl.rewards.functions.load_plugin", lambda _, name: functions[int(name)])
        Rewards(dict(zip("01", weights[: len(functions)], strict=False)), group.task.columns, 10, SETUP).score(
            [group], [{}]
        )
        return [episode.reward for episode in group.episodes]

    return score


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("It is 1,234.", "1234", 1),
        ("3.50", 3.5, 1),
        ("So 2 + 3 = 5", "First 2, then 3.\n#### 5", 1),
        ("-$4", "-4", 1),
        ("4", "-4", 0),
        ("pages 10-12", "12", 1),
        ("1, 2, 3", "2", 0),
        ("1,2,3", "3", 1),
        ("There are three.", "3", 1),
        ("<answer>7</answer> in 2 steps", "7", 1),
        (r"\boxed{9} or 8", "9", 1),
        (".5", "0.5", 1),
        ("12345678901234567891", "12345678901234567890", 0),
        ("no idea", "0", 0),
        ("0", 0, 1),
        ("5", "B", None),
        ("2", r"\frac{1}{2}", 0),
        ("0.5", r"\boxed{\dfrac{1}{2}}", 1),
        ("3/4", "1/4", 0),
        ("-2/8", "-0.25", 1),
        ("1/0", "0", 0),
        (r"\boxed{1{,}000}", "1000", 1),
        (r"90^\circ", "90", 1),
        (r"2\sqrt{5}", "5", 0),
        ("10^3", "3", 0),
        (r"\frac{x}{2}", "2", 0),
        ("5", r"\boxed{2\sqrt{5}}", None),
        ("2", "(1, 2)", None),
        pytest.param("9" * 5000, "9", 0, id="endless digits"),
    ],
)
def test_number_reads_the_final_number(text, answer, expected):
    assert number([text], answer=[answer]) == [expected]


def test_exact_match_ignores_only_case_spacing_and_a_full_stop():
    texts = [" new  York.", "New York City", r"\boxed{\frac{1}{2}}", [{"role": "assistant", "content": "7"}], "7"]
    assert exact_match(texts, solution=["New York", "New York", r"\frac{1}{2}", "007", None]) == [1, 0, 1, 0, None]


def test_an_answer_may_be_a_list_of_right_ones_or_a_float():
    assert exact_match(["paris", "3", "Rome"], answer=[["Lyon", "Paris"], 3.0, ["Paris"]]) == [1, 1, 0]


def test_format_wants_one_thought_and_then_one_answer():
    good = ["<think>a</think>\n<answer>b</answer>", "<think><b>a</b></think><answer>b</answer> "]
    bad = ["<think> </think><answer>b</answer>", "<answer>b</answer>", good[0] + "!", good[0] + "<answer>c</answer>"]
    assert think_then_answer([*good, *bad]) == [1, 1, 0, 0, 0, 0]


def test_a_perfect_box_scores_1_although_the_image_was_resized(model):
    adapter, seen = policy_for(*model("qwen2_5_vl")).adapter, Observation.ask("Where?", [tiny.picture(0, (640, 480))])
    columns = adapter.reward_columns(adapter.encode(seen))
    assert columns == {"model_image_sizes": [(644, 476)]}
    group = group_of(["[161, 119, 322, 238]", "[161, 119, 322, 357]", "none"], seen, box=[160, 120, 320, 240])
    Rewards({"box_iou": 1.0}, ["box"], 1, SETUP).score([group], [columns])
    assert [episode.reward for episode in group.episodes] == pytest.approx([1, 0.5, 0])


def test_a_trl_function_gets_aligned_lists_by_keyword(scored):
    seen = {}

    def reward(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **others):
        seen.update(prompts=prompts, completions=completions, ids=completion_ids, level=level)
        log_metric("checked", trainer_state.max_steps)
        log_extra("parsed", ["x", "y"])
        return [1, 2]

    group = group_of(["a", "b"], level=3)
    assert scored(group, reward) == [1, 2]
    assert seen == {"prompts": ["Q", "Q"], "completions": ["a", "b"], "ids": [[97], [98]], "level": [3, 3]}
    assert (group.figures, group.episodes[1].notes) == ([("checked", 10)], {"parsed": "y"})
    scored(group_of(["a", "b"], level=3, prompt=[{"role": "user", "content": "Q"}]), reward)
    assert seen["completions"][1] == [{"role": "assistant", "content": "b"}]


def test_weights_apply_and_none_or_nan_is_no_reward(scored):
    async def late(completions):
        return [None, 1.0, math.nan]

    first = lambda completions: torch.tensor([2.0, 2.0, math.nan])  # noqa: E731
    assert scored(group_of("abc"), first, late, weights=(0.5, 3.0)) == [1.0, 4.0, None]
    assert scored(group_of("ab"), lambda completions: [np.True_, np.float32(0.5)]) == [1.0, 0.5]


@pytest.mark.parametrize("result", [[1.0], 1.0, None, [1.0, math.inf], [1.0, "1"], [[1.0], [2.0]], np.ones((2, 1))])
def test_a_bad_result_is_refused_with_the_row(scored, result):
    with pytest.raises(UserError, match=r"rows\.jsonl, line 4 returned"):
        scored(group_of("ab"), lambda completions: result)


def test_a_function_cannot_edit_the_dataset(scored):
    group = group_of("ab", options=[1, 2])
    scored(group, lambda options: [options[0].pop(), 0])
    assert group.task.columns["options"] == [1, 2]


def test_a_missing_answer_column_is_refused_at_the_start():
    with pytest.raises(UserError, match=r"'answer' or 'solution'.*only prompt, label"):
        Rewards({"number": 1.0}, ["prompt", "label"], 1, SETUP)
