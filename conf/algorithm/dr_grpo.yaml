# Liu et al. 2025: no division by a group's spread or by a completion's length.
defaults:
  - grpo_schema

scale_advantages: false
average: constant
