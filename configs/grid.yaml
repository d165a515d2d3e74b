# GRPO on the grid, after grid_sft.yaml. Arriving is the only reward.
init: runs/grid_sft
env: {name: grid, image_size: 28}
steps: 300
rollout: {groups: 16, group_size: 4, max_new_tokens: 2}
trainer: {epochs: 2, minibatches: 2}
lora: {rank: 0}
optim: {lr: 2e-4, warmup_steps: 10, decay_steps: 340}
validation: {every: 1000, count: 200}
