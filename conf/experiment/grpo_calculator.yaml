# @package _global_
# The second half: GRPO teaches the model to call the tool and not to guess. Give model.name the
# export of experiment=sft_calculator. See docs/agents.md.
defaults:
  - override /algorithm: grpo

data:
  train: ${bundled:products_train.jsonl}
  validation: ${bundled:products_validation.jsonl}
  template: chatml_tools
algorithm:
  tools: ["${bundled:calculator.py}:calculator"]
  max_turns: 2
  group_size: 8
  max_new_tokens: 96
  rewards: [last_word]
  average: token
trainer:
  batch_size: 4
  max_steps: 10
optim:
  lr: 2e-5
