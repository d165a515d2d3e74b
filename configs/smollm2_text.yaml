# SmolLM2-135M learns to pick the largest of four numbers.
adapter: causal_lm
steps: 60
rollout: {groups: 8, max_new_tokens: 6}
lora: {rank: 16}
optim: {lr: 2e-4}
validation: {every: 1000, count: 200}
