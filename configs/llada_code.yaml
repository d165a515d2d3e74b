# JustGRPO's settings for LLaDA-8B-Instruct on code. Not run at full size. Add adapter.trust_remote_code=true.
adapter: {name: diffusion_lm, model: GSAI-ML/LLaDA-8B-Instruct}
# AceCode-Hard, downloaded by hand: rows with question and test_cases.
data: {path: datasets/acecode_hard.jsonl, holdout: 200}
reward: [code_block, code_share]
steps: 125
parallel: fsdp
rollout: {groups: 64, group_size: 16}
loss: {reduction: fixed}
optim: {lr: 5e-6}
save: {every: 10}
validation: {every: 1000}
