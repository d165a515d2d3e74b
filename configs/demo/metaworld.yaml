# The stages of `vla-rl demo env=metaworld`, laid out as in tabletop.yaml.
# MetaWorld's scripted experts show reach and push three times each, and the other tasks once.
recording:
  env:
    max_steps: 50
    tasks: &harder_ones_thrice [reach, push, door-open, reach, push, drawer-open, reach, push, window-open]
  record.episodes: 9
sft:
  adapter: {chunk: 2, state_floor: 0.1}
  data.holdout: 0
  batch_size: 64
  steps: 500
  optim.decay_steps: 500
  log.samples: 0
  save.every: 0
grpo:
  env: {max_steps: 32, tasks: *harder_ones_thrice}
  steps: 100
  rollout.groups: 12
  trainer: {epochs: 4, minibatches: 2}
  optim.decay_steps: 110
  log.samples: 1
validate:
  env: {max_steps: 50, tasks: [reach, push, door-open, drawer-open, window-open]}
  validation: {count: 250, show: 5}

action_tokens:
  # Wide labels leave the policy room to explore.
  sft: {adapter.bins: 11, adapter.soft_labels: 0.2}
  grpo: {optim.lr: 5e-4}
flow:
  # With more steps, most of an action's noise comes from early ones, whose log-probs say little about it.
  sft: {adapter.denoising_steps: 2, adapter.noise: 0.6}
  grpo: {optim.lr: 6e-4}
