# Zheng et al. 2025: one ratio a completion. It stays close to 1, so the clip is narrow.
defaults:
  - grpo_schema

ratio: sequence
clip_low: 3e-4
clip_high: 4e-4
# The clip acts from a rollout's second update on. The paper makes four.
minibatches: ${at_most:4,${trainer.batch_size}}
