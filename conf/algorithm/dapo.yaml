# Yu et al. 2025: a higher upper clip, a mean over tokens, resampling, and a penalty near the limit.
defaults:
  - grpo_schema

clip_high: 0.28
average: token
resample_rounds: 2
overlong_fraction: 0.2
# The clip acts from a rollout's second update on. The paper makes sixteen.
minibatches: ${at_most:16,${trainer.batch_size}}
