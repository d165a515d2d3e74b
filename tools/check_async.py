"""Held-out reward of asynchronous runs beside the synchronous one: `python -m tools.check_async TASK SEED...`.

`text` is the recipe smollm2_text, and `tabletop` the demo's GRPO stage from one SFT run per seed. Runs are kept in
runs/check-async, and continue where they stopped.
"""

import json
import statistics
import sys
from pathlib import Path

from tests.support.runs import command, rows
from tools import jobs
from vla_rl.config.demos import Demo

FOLDER = Path("runs/check-async")
LAYOUTS = {
    "synchronous": (1, []),
    "1+1": (2, ["rollout.workers=1"]),
    "2+2-fsdp": (4, ["rollout.workers=2", "parallel=fsdp"]),
}


def text(seed):
    return ["config=smollm2_text", f"seed={seed}"]


def tabletop(seed):
    demo, data, sft = Demo([f"seed={seed}"]), FOLDER / f"data-{seed}", FOLDER / f"sft-{seed}"
    if not data.exists():
        command("record", *demo.settings("recording", output=data))
    command("train", *demo.settings("sft", output=sft, trainer="sft", **{"data.path": data}))
    return [*demo.settings("grpo", init=sft), "validation.every=1000", "validation.count=200"]


def main(task, *seeds):
    for seed in seeds:
        settings = {"text": text, "tabletop": tabletop}[task](seed)
        for layout, (ranks, own) in LAYOUTS.items():
            run = jobs.train(FOLDER / f"{task}-{seed}-{layout}", ranks, *settings, *own)
            before, *_, after = rows(run, "validation")
            score = "success" if "success" in after else "reward"
            result = {"task": task, "seed": seed, "layout": layout, "before": before[score], "after": after[score]}
            result["interval"] = [round(end, 3) for end in after[f"{score}_interval"]]
            result["age"] = round(statistics.fmean(row.get("age/mean", 0) for row in rows(run)), 2)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
