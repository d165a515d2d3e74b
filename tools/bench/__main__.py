"""Times a GRPO step of vla_rl and of trl 1.20.0, each in a process of its own. Run `make bench` on an idle machine.

A step is one prompt with one 512 px image and 8 replies of exactly 16 tokens, from SmolVLM-256M without image
splitting: fp32, all weights trained, KL 0.04, random rewards. TRL gets its best settings for a CPU: no activation
checkpointing, and as many samples in a pass as `--trl-micro-batch` says.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLES, REPLY_TOKENS, KL = 8, 16, 0.04


def random_reward(completions, **_):
    return [random.random() for _ in completions]


def questions(count):
    from vla_rl.data_backends.generated import Count, CountConfig

    tasks = Count(CountConfig(size=512)).training()[:count]
    return [(task.observation.text, task.observation.images[0]) for task in tasks]


def time_ours(folder, options):
    from vla_rl.cli import main

    with (folder / "rows.jsonl").open("w") as file:
        for index, (text, image) in enumerate(questions(options.steps + 1)):
            image.save(folder / f"{index}.png")
            print(json.dumps({"prompt": text, "image": f"{index}.png"}), file=file)
    settings = f"adapter=vlm adapter.model={MODEL} adapter.processor.do_image_splitting=false lora.rank=0 device=cpu"
    settings += f" adapter.freeze_vision=false rollout.groups=1 rollout.group_size={SAMPLES} loss.kl={KL}"
    settings += (
        f" rollout.min_new_tokens={REPLY_TOKENS} rollout.max_new_tokens={REPLY_TOKENS} steps={options.steps + 1}"
    )
    places = [f"data.path={folder}/rows.jsonl", f"reward={__file__}:random_reward", f"output={folder}/run"]
    assert main(["train", *settings.split(), *places]) == 0
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()][1:]
    assert all(row["length/mean"] == REPLY_TOKENS and row["grad_norm/vision"] > 0 for row in rows)
    phases = {
        name: statistics.median(row[f"time/{name}"] for row in rows) for name in ("sample", "reference", "update")
    }
    return {"seconds": [row["time/step"] for row in rows], "memory": rows[-1]["peak_memory_gb"], "phases": phases}


def time_trl(folder, options):
    import datasets
    import transformers
    import trl

    assert trl.__version__ == "1.20.0", trl.__version__
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    rows = [
        {"prompt": [{"role": "user", "content": text}], "image": image} for text, image in questions(options.steps + 1)
    ]
    arguments = trl.GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=options.trl_micro_batch,
        gradient_accumulation_steps=SAMPLES // options.trl_micro_batch,
        num_generations=SAMPLES,
        max_completion_length=REPLY_TOKENS,
        generation_kwargs={"min_new_tokens": REPLY_TOKENS},
        beta=KL,
        loss_type="grpo",
        max_steps=options.steps + 1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        MODEL,
        reward_funcs=random_reward,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoProcessor.from_pretrained(
            MODEL, do_image_splitting=False, padding_side="left"
        ),
        callbacks=[Clock()],
    )
    assert all(weight.requires_grad for weight in trainer.model.parameters())
    trainer.train()
    assert all(row["completions/mean_length"] == REPLY_TOKENS for row in trainer.state.log_history[:-1])
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"seconds": [end - start for start, end in pairwise(ends)], "memory": memory, "phases": {}}


def main():
    sides = {"vla_rl": time_ours, "trl": time_trl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl-micro-batch", type=int, default=SAMPLES, choices=[1, 2, 4, 8])
    parser.add_argument("--side", choices=sides, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(sides[options.side](Path(folder), options)))
        return

    medians = {}
    for side in sides:
        output = subprocess.check_output([sys.executable, __file__, *sys.argv[1:], "--side", side], text=True)
        result = json.loads(output.splitlines()[-1])
        medians[side] = statistics.median(result["seconds"])
        steps = ", ".join(f"{seconds:.1f}" for seconds in result["seconds"])
        phases = "".join(f", {name} {seconds:.1f} s" for name, seconds in result["phases"].items())
        print(f"{side}: {medians[side]:.1f} s a step ({steps}), peak {result['memory']:.1f} GB{phases}", flush=True)
    print(f"Speed-up: {medians['trl'] / medians['vla_rl']:.1f}x")


if __name__ == "__main__":
    main()
