# SmolVLM-256M learns to count the circles of one colour.
adapter:
  name: vlm
  processor:
    do_image_splitting: false
    size: {longest_edge: 512}
steps: 64
rollout: {groups: 3, max_new_tokens: 6}
lora: {rank: 16}
optim: {lr: 2e-4, decay_steps: 80}
validation: {every: 1000, count: 100}
