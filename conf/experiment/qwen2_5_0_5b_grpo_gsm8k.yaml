# @package _global_
# GRPO on GSM8K, for one GPU. Not run at this size.
defaults:
  - override /algorithm: grpo

model:
  name: Qwen/Qwen2.5-0.5B-Instruct
parallel:
  dp: 1
data:
  train: {path: openai/gsm8k, subset: main}
  validation: {path: openai/gsm8k, subset: main}
  prompt_suffix: "\n\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  max_new_tokens: 512
  rewards: [math]
packing:
  max_tokens: 8192
trainer:
  batch_size: 32
  validate_every: 50
optim:
  lr: 1e-6
