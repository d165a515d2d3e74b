"""A step of SmolLM2-135M with ten times as much of one thing. The base is 1 of 10,000 rows, with 8 replies."""

import statistics

from tools.bench.ours import settings_for, timed_rows
from tools.bench.workloads import WORKLOADS, Workload

WORKLOAD = Workload(WORKLOADS["long_answer"].model, reply_tokens=16, words=36)
MORE = {"group_size": ["rollout.group_size=80"], "groups": ["rollout.groups=10"]}


def measure(case, folder, options):
    settings = settings_for(WORKLOAD, folder, 100_000 if case == "rows" else 10_000)
    timed = timed_rows(folder, options.steps, *settings, *MORE.get(case, []), *options.set)
    return {"seconds": statistics.median(row["time/step"] for row in timed), "memory": timed[-1]["peak_memory_gb"]}
