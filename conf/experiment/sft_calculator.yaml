# @package _global_
# The first half of the calculator recipe. A third of these chats call the tool, and the others
# answer at once, which a model this small can only do by guessing. See docs/agents.md.
data:
  train: ${bundled:calculator_chats.jsonl}
  template: chatml_tools
trainer:
  batch_size: 6
optim:
  lr: 1e-4
