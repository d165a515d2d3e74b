"""The update's cost for an 8-turn episode, against one plain pass over its final context.

python -m tools.bench_turns [key=value ...]
"""

import json
import statistics
import sys
import time

import torch

from tests.support.robots import pool
from tests.support.runs import policy_for
from vla_rl import Sampling, Task
from vla_rl.rollout.collector import Collector

SMALL_IMAGES = "{do_image_splitting: false, size: {longest_edge: 128}, max_image_size: {longest_edge: 128}}"
SMOLVLM = ["adapter=vlm", f"adapter.processor={SMALL_IMAGES}", "adapter.processor.image_seq_len=4"]
REPEATS = 5


def updater(settings, packing):
    """Without packing, the last turn alone is the model's own forward over the final context."""
    policy = policy_for(*settings, "lora.rank=0", f"adapter.packing={packing}")
    collector, sampling = Collector(policy.adapter, 1, envs=pool("env=grid")), Sampling(max_new_tokens=4, temperature=0)
    (group,) = policy.infer(lambda model: collector.act(model, {0: Task("start")}, 1, sampling, 0))
    turns = group.episodes[0].decisions
    assert len(turns) == 8

    def update(decisions):
        start = time.process_time()
        for one in policy.adapter.plan(decisions, 1):
            some = [decisions[row] for row in one.rows]
            policy.adapter.forward(policy.model, some, one.units).logprobs.sum().backward()
        policy.model.zero_grad()
        return time.process_time() - start

    return update, turns


def main(settings):
    torch.set_num_threads(1)
    (ours, turns), (plain, plain_turns) = (updater(settings or SMOLVLM, packing) for packing in (True, False))
    assert turns[-1].prompt.length == plain_turns[-1].prompt.length
    pairs = [(ours(turns), plain(plain_turns[-1:])) for _ in range(1 + REPEATS)][1:]
    episode, one_pass = map(statistics.median, zip(*pairs, strict=True))
    figures = {"tokens": turns[-1].prompt.length, "episode": episode, "one_pass": one_pass, "ratio": episode / one_pass}
    print(json.dumps(figures | {"a_pass_per_turn": plain(plain_turns)}))


if __name__ == "__main__":
    main(sys.argv[1:])
