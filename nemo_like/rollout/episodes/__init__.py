"""Episodes: completions in which the model calls tools, reads their replies, and goes on.

The sampler only draws tokens, and asks an `EpisodeSet` (episode_set.py) what follows each turn.
That set's `Episode`s (episode.py) parse the calls (calls.py) and have them made in forks of one
worker (toolbox.py). hosting.py is what runs in those forks, and counts.py makes the metrics.
"""
