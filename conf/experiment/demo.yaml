# @package _global_
# SFT of SmolLM2-135M-Instruct on the bundled data, on two ranks: minutes on a laptop.
defaults:
  - override /parallel: dp2
  - override /data: demo

trainer:
  batch_size: 16
optim:
  lr: 5e-5
