# The first steps of smollm2_text.
adapter: causal_lm
steps: 25
rollout: {groups: 8, max_new_tokens: 6}
lora: {rank: 16}
optim: {lr: 2e-4}
validation: {every: 1000, count: 100}
