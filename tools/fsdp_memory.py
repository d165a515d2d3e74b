"""Measures what a rank holds while a run starts and saves a checkpoint. Linux only: `python -m tools.fsdp_memory`.

The model is a Llama of 400 million random weights, stored in bf16: 1.6 GB in the fp32 that it is trained in. Memory
is the peak of a process's anonymous pages above their level at its start. Mapped files are not counted, since the
kernel shares them between ranks and drops them at will.
"""

import json
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers

from tests.support import tiny
from tests.support.ranks import launch
from vla_rl.commands import assembly
from vla_rl.commands.train import build_trainer
from vla_rl.parallel.world import World
from vla_rl.trainers.run_folder import RunFolder


def anonymous_gb():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure(arguments):
    base, readings = anonymous_gb(), []

    def watch():
        while True:
            readings.append(anonymous_gb() - base)
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    world = World()
    config = assembly.configure(arguments, world)
    trainer = build_trainer(config, world, RunFolder(assembly.output_of(config)))
    started = len(readings)
    trainer.save()
    trainer.saver.wait()
    print(json.dumps([max(readings[:started]), max(readings[started:])]), flush=True)
    world.close()


def main():
    with tempfile.TemporaryDirectory() as folder:
        tiny.save("llama", folder)
        sizes = {"hidden_size": 1024, "intermediate_size": 4400, "num_hidden_layers": 24, "initializer_range": 0.02}
        config = transformers.LlamaConfig(**tiny.TEXT | sizes)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for rank in (8, 0):
            for ranks in (1, 2, 4):
                settings = ["adapter=causal_lm", f"adapter.model={folder}", f"lora.rank={rank}", "parallel=fsdp"]
                with tempfile.TemporaryDirectory() as run:
                    outcomes = launch(ranks, *settings, "device=cpu", f"output={run}", function=measure)
                assert all(outcome.code == 0 for outcome in outcomes), outcomes
                start, save = map(max, zip(*(json.loads(outcome.out) for outcome in outcomes), strict=True))
                print(f"lora.rank={rank}, {ranks} ranks: {start:.2f} GB to start, {save:.2f} GB to save", flush=True)


if __name__ == "__main__":
    main()
