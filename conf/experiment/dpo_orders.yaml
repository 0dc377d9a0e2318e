# @package _global_
# DPO teaches SmolLM2-135M-Instruct to prefer the right record of a shop order. See docs/dpo.md.
defaults:
  - override /algorithm: dpo

data:
  train: ${bundled:pairs_train.jsonl}
  validation: ${bundled:pairs_validation.jsonl}
trainer:
  batch_size: 8
