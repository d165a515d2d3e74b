# DistilBERT learns to write four digits backwards.
adapter: diffusion_lm
steps: 40
# Of its 30,000 tokens only nine can be right, so sample among the likeliest.
rollout: {groups: 4, top_k: 12}
# Without the bonus, it can settle on one digit for good.
loss: {entropy: 0.15}
lora: {rank: 16}
optim: {lr: 1e-3, decay_steps: 60}
validation: {every: 1000}
