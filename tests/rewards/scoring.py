"""Scoring replies as a training step does."""

import time
from pathlib import Path

from vla_rl import Decision, Observation, Task
from vla_rl.config.schema import RewardsConfig
from vla_rl.records import Episode, Group, Reply
from vla_rl.rewards.calling import Rewards
from vla_rl.rewards.functions import Setup

SETUP = Setup(RewardsConfig())
OWN = Path(__file__).with_name("own_rewards.py")


def group_of(texts, observation=None, **columns):
    replies = [Reply(text) for text in texts]
    for reply in replies:
        reply.token_ids = tuple(reply.encode())
    task = Task("rows.jsonl, line 4", observation or Observation.ask("Q"), {"prompt": "Q"} | columns)
    return Group(task, 0, [Episode([Decision(None, reply, 1)]) for reply in replies])


def score(name, *groups, **settings):
    """The episodes of all the groups, scored by `reward=name` under `rewards.*` settings."""
    rewards = Rewards({name: 1.0}, groups[0].task.columns, 10, Setup(RewardsConfig(**settings)))
    try:
        rewards.score(groups, [{}] * len(groups))
    finally:
        rewards.close()
    return [episode for group in groups for episode in group.episodes]


def rewards_of(name, *groups, **settings):
    episodes = score(name, *groups, **settings)
    assert [episode.error for episode in episodes if episode.error] == []
    return [episode.reward for episode in episodes]


def has_ended(pid):
    """Waits for it, as a signal takes a moment. An orphan may stay a zombie."""
    for _ in range(3000):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False
