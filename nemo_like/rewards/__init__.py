"""The built-in rewards, to call or to wrap: `math(completions=[text], answer=[value])`.

built_in.py defines them. They strip a reply's reasoning (reasoning.py), find its final answer
(answers.py) and compare that, for `math` through equivalence.py. calling.py and trainer_state.py
call any reward function, a user's too, inside a worker process. digests.py notices when a reward's
code has changed, and arbitrary.py is the reward of task=verify.

Reward workers import this package, so it must stay quick to import.
"""

from nemo_like.rewards.built_in import exact_match, last_word, math

__all__ = ["exact_match", "last_word", "math"]
