adapter:
  name: causal_lm
  model: /fixture/llama
  processor: {}
  trust_remote_code: false
  chat_template: true
  chat_template_kwargs: {}
  max_prompt_tokens: null
  packing: true
  attention: auto
  liger: true
data:
  name: prompts
  path: /fixture/rows.jsonl
  split: train
  subset: null
  val_path: null
  val_split: null
  holdout: 0.0
  columns: {}
  reward_columns: []
  fetch_urls: false
  video_fps: 2.0
  video_frames: 32
  template: ''
env:
  name: null
  max_steps: 100
  robot: null
  workers: null
  timeout: 60.0
trainer:
  name: grpo
  epochs: 1
  minibatches: 1
parallel:
  name: ddp
  shard_size: null
  balance: false
  timeout: 1800.0
rollout:
  groups: 4
  group_size: 2
  max_new_tokens: 150
  min_new_tokens: 0
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  refills: 0
  batch: 128
  workers: 0
  staleness: 2
  send_every: 1
  round_tokens: 50
  round_turns: 0
loss:
  name: grpo
  advantage: normalized
  ratio: unit
  clip: ratio
  clip_low: 0.2
  clip_high: 0.2
  weight_cap: 5.0
  stale_cap: 2.0
  reduction: sample
  kl: 0.1
  kl_in_reward: false
  kl_target: null
  kl_horizon: 10000
  entropy: 0.0
rewards:
  timeout: 300.0
  workers: null
  concurrency: 64
  free_tokens: 0
  model: null
  label: null
  math_seconds: 5
  code_seconds: 10.0
  code_memory_mb: 1024
  unsafe_code: false
optim:
  bits: 32
  lr: 0.01
  group_lr: {}
  beta1: 0.9
  beta2: 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  group_max_grad_norm: {}
  warmup_steps: 0
  decay_steps: 0
  decay: cosine
  final_lr_share: 0.1
offload:
  optimizer: false
  reference: false
lora:
  rank: 2
  alpha: 4.0
  targets: []
save:
  every: 50
  keep: 2
  background: true
validation:
  every: 0
  count: null
  temperature: 0.0
  skip: 0
  show: 4
log:
  samples: 2
  images_every: 10
  tensorboard: false
  wandb: null
  profile: []
  peak_tflops: null
reward:
  length: 1.0
steps: 1
seed: 0
output: text
init: null
batch_size: 16
micro_batch: 16
micro_tokens: 0
device: auto
precision: auto
activation_checkpointing: null
onednn: true
versions:
  vla_rl: 0.1.0
  torch: 2.14.1
  transformers: 5.27.1
  peft: 0.22.0
