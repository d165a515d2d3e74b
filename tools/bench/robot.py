"""The demo's GRPO stage, after a brief SFT. Envs run in the trainer's process, so that their time can be told apart."""

from tests.support.runs import command
from tools.bench.ours import timed_rows
from vla_rl.config.demos import Demo


def measure(case, folder, options):
    env, adapter = case.split("-")
    demo, data, sft = Demo([f"env={env}", f"adapter={adapter}", "sft.steps=100"]), folder / "data", folder / "sft"
    command("record", *demo.settings("recording", output=data))
    command("train", *demo.settings("sft", output=sft, trainer="sft", **{"data.path": data}))
    timed = timed_rows(folder, options.steps, *demo.settings("grpo", init=sft), "env.workers=0", *options.set)
    total = {name: sum(row[name] for row in timed) for name in ("samples", "time/step", "time/env")}
    return {"episodes": total["samples"] / total["time/step"], "outside": 1 - total["time/env"] / total["time/step"]}
