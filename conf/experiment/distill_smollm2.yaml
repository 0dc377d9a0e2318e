# @package _global_
# SmolLM2-135M-Instruct learns from SmolLM2-360M-Instruct. See docs/distillation.md.
defaults:
  - override /algorithm: distill
  - override /data: demo

algorithm:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
trainer:
  batch_size: 16
