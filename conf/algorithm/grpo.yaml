defaults:
  - grpo_schema
