# A small VLM with random weights gets a brief start on the grid. docs/agents.md has the commands.
# Longer SFT on few demonstrations learns them by heart, and GRPO gains little after it.
adapter: {name: qwen2_5_vl, model: runs/small-vlm}
data: {path: runs/grid-demos/episodes.jsonl}
trainer: sft
steps: 110
batch_size: 24
lora: {rank: 0}
optim: {lr: 5e-4, warmup_steps: 30}
