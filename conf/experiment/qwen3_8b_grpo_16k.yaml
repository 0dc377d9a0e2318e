# @package _global_
# GRPO with 16k tokens of context, for 8 GPUs of 80 GB. Set data.train. Not run at this size.
defaults:
  - override /algorithm: grpo

model:
  name: Qwen/Qwen3-8B
parallel:
  tp: 4
data:
  max_length: 16384
  prompt_suffix: "\n\nReason step by step, and put the final answer in \\boxed{}."
algorithm:
  group_size: 8
  max_new_tokens: null  # A completion may have all that its prompt leaves.
  average: token
  rewards: [math]
trainer:
  batch_size: 64
optim:
  lr: 1e-6
