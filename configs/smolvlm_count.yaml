# SmolVLM-256M learns to count the circles of one colour.
adapter:
  name: vlm
  processor:
    do_image_splitting: false
    size: {longest_edge: 512}
steps: 42
# The model is sure of its answers. Without the warm temperature and the KL, it can settle on one number for good.
rollout: {groups: 3, group_size: 16, max_new_tokens: 4, temperature: 1.5, top_k: 5}
loss: {kl: 0.1}
lora: {rank: 16}
optim: {lr: 1.5e-4, warmup_steps: 4, decay_steps: 70}
validation: {every: 1000, count: 100}
