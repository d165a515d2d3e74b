# GRPO on the grid, after grid_sft.yaml. Arriving is the only reward.
init: runs/grid_sft
env: {name: grid, size: 4, walls: 2, pixels: 28}
steps: 200
rollout: {groups: 12, group_size: 6, max_new_tokens: 2, temperature: 1.5}
trainer: {epochs: 2}
lora: {rank: 0}
optim: {lr: 4e-4, warmup_steps: 10, decay_steps: 220}
validation: {every: 1000, count: 200}
