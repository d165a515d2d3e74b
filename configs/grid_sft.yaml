# A small VLM with random weights learns the grid from a few demonstrations. docs/agents.md has the commands.
adapter: {name: qwen2_5_vl, model: runs/small-vlm}
data: {path: runs/grid-demos/episodes.jsonl}
trainer: sft
steps: 110
batch_size: 24
lora: {rank: 0}
optim: {lr: 5e-4, warmup_steps: 30}
