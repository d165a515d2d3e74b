"""Asynchronous and partial rollouts on two cores: `python -m tools.bench_async [overlap|overlap_wide|partial]`.

The policy is `adapter=flow` on the built-in backbone. Every episode has an env process to itself, in every layout, so
the synchronous runs already wait for all their envs at once.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.runs import rows
from tools import jobs

ENV = Path(__file__).with_name("slow_env.py")
GROUPS, GROUP_SIZE, TURNS, WARM_UP, OVERLAP_STEPS = 4, 4, 4, 4, 40
EPISODES = GROUPS * GROUP_SIZE
COMMON = ["adapter=flow", "adapter.chunk=1", "adapter.width=1024", "adapter.depth=4", "trainer.epochs=2"]
COMMON += [f"env={ENV}:Slow", "env.max_steps=10000", f"rollout.groups={GROUPS}", f"rollout.group_size={GROUP_SIZE}"]
COMMON += ["optim.lr=1e-5", "save.every=0", "log.samples=0"]


def measure(ranks, steps, *settings, threads=1):
    """The rows after the warm-up, and the mean of a metric over them."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [*COMMON, f"env.workers={EPISODES}", f"steps={WARM_UP + steps}", *settings]
        timed = rows(jobs.train(Path(folder), ranks, *settings, threads=threads))[WARM_UP:]
    return lambda name: statistics.fmean(row.get(name, 0) for row in timed)


def report(**figures):
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)


def overlap(*settings):
    """Seconds per step. With perfect overlap, a step takes as long as the slower phase does alone on one thread."""
    update = measure(1, OVERLAP_STEPS, *settings)("time/update")
    for share in (0, 0.5, 1, 2):
        run = [OVERLAP_STEPS, *settings, f"env.latency={share * update / TURNS}"]
        alone, apart = measure(1, *run), measure(2, *run, "rollout.workers=1")
        perfect = max(alone("time/update"), alone("time/step") - alone("time/update"))
        threads, ranks = measure(1, *run, threads=2), measure(2, *run)
        report(
            latency=share,
            sample=alone("time/sample"),
            update=alone("time/update"),
            perfect=perfect,
            asynchronous=apart("time/step"),
            share_of_perfect=perfect / apart("time/step"),
            two_threads=threads("time/step"),
            two_ranks=ranks("time/step"),
            speed_up=min(threads("time/step"), ranks("time/step")) / apart("time/step"),
        )


def overlap_wide():
    overlap("adapter.width=2048")


def partial():
    """Trained turns per second, with the same number of episodes in progress."""
    for sigma, steps in ((1, 30), (0, 12)):
        env = [f"env.sigma={sigma}", "env.mean_steps=10", "env.latency=0.05"]
        whole = measure(1, steps, *env, threads=2)
        for staleness in (1, 3):
            rounds = measure(1, steps, *env, "rollout.round_turns=1", f"rollout.staleness={staleness}", threads=2)
            rates = [one("tokens") / one("time/step") for one in (whole, rounds)]
            report(
                sigma=sigma,
                staleness=staleness,
                whole_step=whole("time/step"),
                partial_step=rounds("time/step"),
                whole_units=whole("length/mean"),
                partial_units=rounds("length/mean"),
                update=rounds("time/update"),
                age=rounds("age/mean"),
                dropped=rounds("dropped_groups"),
                speed_up=rates[1] / rates[0],
            )


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    benchmarks = {one.__name__: one for one in (overlap, overlap_wide, partial)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
