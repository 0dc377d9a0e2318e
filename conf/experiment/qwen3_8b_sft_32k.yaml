# @package _global_
# SFT on up to 32k tokens, for 8 GPUs of 80 GB. Set data.train. Not run at this size.
defaults:
  - override /optim: adamw_cosine

model:
  name: Qwen/Qwen3-8B
parallel:
  tp: 4
  cp: 2
trainer:
  batch_size: 64
optim:
  lr: 1e-5
