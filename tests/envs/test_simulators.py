import metaworld
import numpy as np
import pytest

from tests.support.runs import command
from vla_rl.envs.metaworld import MetaWorld, MetaWorldConfig
from vla_rl.envs.tabletop import COLOURS, Tabletop, TabletopConfig


@pytest.mark.parametrize(("task", "least"), [("reach", 1.0), ("push", 0.85)])
def test_the_tabletop_s_expert_succeeds_and_standing_still_does_not(tmp_path, task, least):
    (result,) = command("record", "env=tabletop", f"env.tasks={task}", "record.episodes=40", f"output={tmp_path}")
    assert result["success"] >= least
    env = Tabletop(TabletopConfig(tasks=[task]))
    for seed in range(20):
        env.reset(seed)
        assert not any(env.step(np.zeros(2)).success for _ in range(48))


def where(seen):
    """The named block's place, from the instruction and the pixels alone."""
    (colour,) = [colour for name, colour in COLOURS.items() if name in seen.text]
    rows, columns = (np.abs(np.asarray(seen.images[0], int) - colour).max(-1) <= 1).nonzero()
    return (np.array([columns.mean(), rows.mean()]) + 0.5) / 24 - 1


@pytest.mark.parametrize(("mislead", "least", "most"), [("none", 30, 30), ("instruction", 0, 0), ("image", 0, 3)])
def test_the_picture_and_the_instruction_lead_to_the_goal(mislead, least, most):
    env, successes = Tabletop(TabletopConfig(mislead=mislead)), 0
    for seed in range(30):
        goal = where(env.reset(seed))
        for _ in range(16):
            step = env.step(((goal - env.hand) / 0.15).clip(-1, 1))
        successes += step.done and step.success
    assert least <= successes <= most


@pytest.mark.parametrize("place", range(5))
def test_metaworld_s_quick_starts_equal_the_package_s_own(place):
    config = MetaWorldConfig(repeat=1)
    plain = metaworld.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{config.tasks[place]}-v3-goal-observable"]()
    plain._freeze_rand_vec, plain.seeded_rand_vec = False, True
    first, sibling, starts = MetaWorld(config), MetaWorld(config), []
    for seed in (place, place + 5):
        plain.seed(seed)
        raw = plain.reset()[0]
        for env in (first, sibling):
            assert np.array_equal(env.reset(seed).state[:10], np.float32([*raw[:7], *raw[-3:]]))
        starts.append(raw)
        for _ in range(200):
            action = first.expert().clip(-1, 1)
            steps, (raw, *_, info) = [env.step(action) for env in (first, sibling)], plain.step(action)
            assert all(np.array_equal(step.observation().state[:7], np.float32(raw[:7])) for step in steps)
            if steps[0].done:
                break
        assert info["success"] and steps[0].reward == 1
    assert not np.array_equal(*starts)
