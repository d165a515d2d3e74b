"""Each rank's memory over 1,000 steps of a tiny Qwen2.5-VL: `python -m tools.flat_memory`. Linux only.

The figures are MB of anonymous pages: the median over the 100 steps before each mark.
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import tiny
from tests.support.runs import TOYS
from tools import jobs

MARKS = (200, 400, 600, 800, 1000)
COMMON = ["adapter=qwen2_5_vl", f"data={TOYS}:Colours", f"reward={TOYS}:spread", "lora.rank=0", "loss.kl=0.1"]
COMMON += ["rollout.groups=2", "rollout.group_size=3", "rollout.max_new_tokens=4", "optim.lr=1e-4", "save.every=50"]
COMMON += ["validation.every=100", "validation.count=4", f"steps={MARKS[-1] + 1}"]
RUNS = {
    "synchronous": (1, []),
    "fsdp": (2, ["parallel=fsdp"]),
    "1 + 1, partial": (2, ["rollout.workers=1", "rollout.round_tokens=2", "rollout.staleness=3"]),
}


def watch(ranks, settings, run):
    job = jobs.start(ranks, [*settings, f"output={run}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    readings, metrics, step = [], run / "metrics.jsonl", 0
    while job.poll() is None:
        time.sleep(0.5)
        if metrics.exists() and (step := metrics.read_bytes().count(b"\n")) <= MARKS[-1]:
            readings.append((step, [1000 * jobs.anonymous_gb(process) for process in jobs.ranks_of(job)]))
    if job.returncode:
        raise SystemExit(f"The run failed after step {step}.")
    windows = [[sizes for step, sizes in readings if mark - 100 < step <= mark] for mark in MARKS]
    return [[round(statistics.median(sizes[rank] for sizes in one), 1) for one in windows] for rank in range(ranks)]


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save("qwen2_5_vl", Path(folder, "model"))
        # A fifth of the vocabulary ends a reply, so that lengths vary and groups are carried over.
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, *range(200, 250)]}))
        for number, (name, (ranks, own)) in enumerate(RUNS.items()):
            sizes = watch(ranks, [*COMMON, f"adapter.model={model}", *own], Path(folder, str(number)))
            print(json.dumps({"run": name, "steps": MARKS, "MB by rank": sizes}), flush=True)


if __name__ == "__main__":
    main()
