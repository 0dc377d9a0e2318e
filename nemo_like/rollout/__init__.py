"""Sampling groups of completions and scoring them, for any algorithm that learns from rewards.

`rollouts.py` is the entry. It asks the sampler for trajectories, and has `scoring.py` turn them
into `Group`s with rewards. Each rank scores only the trajectories that it owns, and the ranks then
share the scores, and neither tokens nor text.
"""
