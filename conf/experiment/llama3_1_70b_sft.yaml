# @package _global_
# SFT for 4 or more nodes of 8 GPUs of 80 GB. Set data.train. Not run at this size.
defaults:
  - override /optim: adamw_cosine

model:
  name: meta-llama/Llama-3.1-70B-Instruct
parallel:
  tp: 8
  pp: 4
trainer:
  batch_size: 128
optim:
  lr: 5e-6
