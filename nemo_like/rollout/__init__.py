"""Sampling groups of completions and scoring them, for any algorithm that learns from rewards.

`rollouts.py` is the entry. It asks the sampler for trajectories, and has `scoring.py` turn them
into `Group`s with rewards. Each rank scores only the trajectories that it owns, and the ranks then
share only the scores.

- `sampling_config.py` and `config.py` have the settings, and `groups.py` what an algorithm gets.
- `unscored.py` only samples, for an algorithm that needs no rewards.
- `scoring.py` calls the reward functions through `rewards.py`, with the text from `replies.py` and
  the answers from `answer_columns.py`.
- `validation.py` turns scores into validation metrics, and `records.py` into completions to read.
"""
