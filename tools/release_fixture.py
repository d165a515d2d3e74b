"""Writes what later releases must still read: `python -m tools.release_fixture EMPTY_FOLDER`.

The runs are trained in that folder, whose path stays in their settings, and then copied to tests/released/.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.support import tiny
from tests.support.releases import QUESTIONS, RELEASED, continued, keys, predicted
from tests.support.runs import command, train, write_rows
from vla_rl import __version__

ROBOT = ["adapter.chunk=2", "adapter.width=32", "adapter.depth=1", "adapter.image_size=8"]
SMALL = ["steps=1", "rollout.groups=4", "log.samples=2", "loss.kl=0.1", "optim.eps=1e-4"]


def write(work):
    os.chdir(work)
    tiny.save("llama", Path("llama"))
    write_rows(Path("rows.jsonl"), [{"prompt": f"{number}?"} for number in range(5)])
    text = ["adapter=causal_lm", "adapter.model=llama", "data.path=rows.jsonl", "lora.rank=2", "optim.lr=1e-2"]
    partial = ["rollout.group_size=2", "rollout.max_new_tokens=150", "rollout.round_tokens=50", "rollout.staleness=2"]
    train("text", *text, *SMALL, *partial, "reward=length")
    command("record", "env=tabletop", "record.episodes=20", "output=demos")
    train(
        "sft", "adapter=flow", *ROBOT, "trainer=sft", "data.path=demos", "steps=200", "batch_size=16", "optim.lr=1e-2"
    )
    train("flow", "init=sft", "env=tabletop", *SMALL, "rollout.group_size=32")
    tiny.picture(0, (8, 8)).save("frame.png")

    folder = RELEASED / __version__
    shutil.copytree(work, folder, ignore=shutil.ignore_patterns("sft", "demos", ".lock*", "report.html"))
    shutil.rmtree(folder / "text/model")
    expected = {name: {"predicted": predicted(work, name), "continued": continued(work, name)} for name in QUESTIONS}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "keys.txt").write_text("\n".join(sorted(keys())) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
