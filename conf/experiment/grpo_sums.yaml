# @package _global_
# GRPO teaches SmolLM2-135M-Instruct to answer two-digit sums: minutes on a laptop.
defaults:
  - override /algorithm: grpo

data:
  train: ${bundled:sums_train.jsonl}
  validation: ${bundled:sums_validation.jsonl}
algorithm:
  group_size: 8
  max_new_tokens: 16
  rewards: [last_word]
  average: token
trainer:
  batch_size: 8
  max_steps: 24
optim:
  lr: 2e-5
