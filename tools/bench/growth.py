"""A step of SmolLM2-135M with ten times as much of one thing.

The base is 1 of 10,000 rows with 16 replies, which fill one micro-batch.
"""

import statistics
from dataclasses import replace

from tools.bench.ours import settings_for, timed_rows
from tools.bench.workloads import WORKLOADS

WORKLOAD = replace(WORKLOADS["long_answer"], reply_tokens=16)
MORE = {"group_size": ["rollout.group_size=160"], "groups": ["rollout.groups=10"]}


def measure(case, folder, options):
    settings = settings_for(WORKLOAD, folder, 100_000 if case == "rows" else 10_000)
    timed = timed_rows(folder, options.steps, *settings, "rollout.group_size=16", *MORE.get(case, []), *options.set)
    return {"seconds": statistics.median(row["time/step"] for row in timed), "memory": timed[-1]["peak_memory_gb"]}
