# @package _global_
# SFT of SmolLM2-135M-Instruct on the bundled data, on two ranks or one GPU: minutes on a laptop.
defaults:
  - override /parallel: dp2_or_one_gpu
  - override /data: demo

trainer:
  batch_size: 16
optim:
  lr: 5e-5
