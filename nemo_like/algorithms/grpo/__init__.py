"""GRPO: sample a group for each prompt, and move towards the completions that beat their group.

`config.py` declares it, `algorithm.py` makes a step's updates, and `advantages.py` and `loss.py`
hold the formulas. `plain.py` has them a second time, for `task=verify`. DAPO, Dr. GRPO and GSPO are
presets of the same settings.
"""
