import numpy as np
import pytest

from tests.support.runs import command, in_process, refusal, rows
from vla_rl import Reply, UserError
from vla_rl.envs.grid import Grid, GridConfig


@pytest.mark.parametrize("tools", [False, True])
def test_the_expert_always_arrives_and_only_then_is_rewarded(tools):
    env = Grid(GridConfig(tools=tools, walls=8))
    for seed in range(50):
        assert env.reset(seed).same_as(env.reset(seed))
        moves = [env.step(env.expert())]
        while not moves[-1].done:
            assert env.place not in env.walls
            moves.append(env.step(env.expert()))
        assert 2 <= len(moves) <= 8 and [one.reward for one in moves] == [0] * (len(moves) - 1) + [1]
        assert len(moves[-1].observation.images) == len(moves) + 1


def test_only_the_picture_shows_the_way():
    env = Grid(GridConfig(image_size=50))
    assert len({env.reset(seed).text for seed in range(9)}) == 1
    picture = env.reset(3).images[0]
    colours = [picture.getpixel(tuple(10 * np.array(cell) + 5)) for cell in (env.place, env.goal, env.walls[0])]
    assert colours == [(0, 0, 255), (50, 205, 50), (0, 0, 0)]


def test_a_reply_that_is_not_one_move_costs_a_turn_and_is_told_why():
    env, malformed = Grid(GridConfig()), Reply("<tool_call>")
    env.reset(0)
    start, malformed.tool_error = env.place, "Not JSON."
    assert env.step("up or down").observation.text.endswith("Make one move.")
    env.config.tools = True
    assert env.step(malformed).observation.text.endswith("Not JSON.") and env.place == start
    with pytest.raises(UserError, match="takes text"):
        env.step(np.zeros(2))


def test_a_recording_is_never_written_over_other_files(tmp_path):
    (recorded,) = command("record", "env=grid", "record.episodes=2", f"output={tmp_path}/demos")
    assert "not an empty folder" in refusal("record", "env=grid", f"output={tmp_path}/demos")
    assert recorded["episodes"] == len(rows(tmp_path / "demos", "episodes")) == 2


class Brittle(Grid):
    def step(self, action):
        if action.token_ids[0] % 8 < self.config.walls:
            raise RuntimeError("the floor gave way")
        return super().step(action)


@pytest.mark.parametrize("walls", [1, 7])
def test_an_env_that_raises_is_counted_and_stops_the_run_if_it_mostly_does(model, tmp_path, walls):
    env = [f"env={__file__}:Brittle", f"env.walls={walls}", "env.max_steps=2", "env.image_size=28"]
    rollout = ["rollout.groups=2", "rollout.max_new_tokens=2", "steps=4"]
    code, _, log = in_process("train", *model("qwen2_5_vl"), *env, *rollout, f"output={tmp_path}")
    assert log.count("Skipping") >= sum(row["failed"] for row in rows(tmp_path)) > 0
    assert all(row["unscored_share"] == row["failed"] / 16 for row in rows(tmp_path))
    last = log.splitlines()[-1]
    assert code == 0 if walls == 1 else code == 2 and "Most samples failed" in last and "the floor gave way" in last


@pytest.mark.parametrize("arguments", [["validate", "validation.count=8"], ["train", "steps=1", "output={}"]])
def test_a_short_run_or_a_validation_that_mostly_fails_says_so(model, tmp_path, arguments):
    env = [f"env={__file__}:Brittle", "env.walls=8", "env.image_size=28", "rollout.max_new_tokens=1"]
    assert "the floor gave way" in refusal(*(one.format(tmp_path) for one in arguments), *model("qwen2_5_vl"), *env)


def test_an_episode_that_outgrows_the_context_is_lost_and_not_left_out(model):
    env = ["env=grid", "env.image_size=28", "rollout.max_new_tokens=1", "validation.count=4", "validation.show=0"]
    (result,) = command("validate", *model("qwen2_5_vl"), *env, "adapter.max_prompt_tokens=200")
    assert (result["success"], result["failed"], result["truncated_share"]) == (0, 0, 1)
    assert 1 < result["length/max"] < 8


class InPlace(Grid):
    def step(self, action):
        before, moved = self._seen, super().step(action)
        before.messages[:], before.images[:], self._seen = self._seen.messages, self._seen.images, before
        assert action.tool_calls == ()
        return moved._replace(observation=before)


def test_an_env_may_add_to_its_own_lists_and_always_gets_a_reply(tmp_path):
    assert command("record", f"env={__file__}:InPlace", "record.episodes=2", f"output={tmp_path}")[0]["episodes"] == 2
