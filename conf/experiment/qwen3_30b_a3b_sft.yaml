# @package _global_
# SFT of a mixture of experts, for 2 or more nodes of 8 GPUs of 80 GB. Set data.train. Not run at
# this size.
defaults:
  - override /optim: adamw_cosine

model:
  name: Qwen/Qwen3-30B-A3B
parallel:
  tp: 2
  pp: 2
  ep: 8
trainer:
  batch_size: 128
optim:
  lr: 1e-5
