# JustGRPO's settings for LLaDA-8B-Instruct on MATH. Not run at full size. Add adapter.trust_remote_code=true.
adapter: {name: diffusion_lm, model: GSAI-ML/LLaDA-8B-Instruct}
data:
  path: ankner/math-500
  val_split: test
  template: |-
    {{prompt}}

    End with your result inside \boxed{}.
reward: math
steps: 125
parallel: fsdp
rollout: {groups: 64, group_size: 16}
loss: {reduction: fixed}
optim: {lr: 5e-6}
save: {every: 10}
validation: {every: 1000}
