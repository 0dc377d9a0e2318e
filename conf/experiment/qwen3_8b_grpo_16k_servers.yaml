# @package _global_
# The same job as qwen3_8b_grpo_16k. Of its 8 GPUs, 4 train while an SGLang server on the others
# samples the next step. Set data.train and rollout.program. Not run at this size.
defaults:
  - qwen3_8b_grpo_16k
  - override /rollout: sglang
  - _self_

rollout:
  tp: 4  # One large server holds the weights once, which leaves more room for its KV cache.
  max_staleness: 1
