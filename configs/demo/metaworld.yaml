# The stages of `vla-rl demo env=metaworld`, laid out as in tabletop.yaml.
# Three demonstrations of each of the five tasks, by MetaWorld's scripted experts.
recording: {record.episodes: 15}
sft: {adapter.chunk: 4, adapter.state_floor: 0.1, data.holdout: 0, steps: 1000, optim.decay_steps: 1000, log.samples: 0, save.every: 0}
grpo:
  steps: 60
  rollout: {groups: 10}
  trainer: {epochs: 4, minibatches: 2}
  log.samples: 1
validate: {validation.count: 250}

action_tokens:
  sft: {adapter.bins: 11, adapter.soft_labels: 0.04}
  grpo: {optim.lr: 7e-4}
flow:
  sft: {adapter.noise: 1.0}
  grpo: {optim.lr: 3e-4}
