# Competition problems. It validates on rows held out of the training split, so the test split stays unseen.
adapter: {name: causal_lm, model: Qwen/Qwen2.5-1.5B-Instruct}
data:
  path: DigitalLearningGmbH/MATH-lighteval
  holdout: 256
  template: |-
    {{prompt}}

    Reason step by step, and put the final answer in \boxed{}.
reward: math
steps: 200
rollout: {groups: 32, max_new_tokens: 1024}
validation: {every: 50}
