"""The built-in rewards, to call or to wrap: `math(completions=[text], answer=[value])`.

Reward workers import this package, so it must stay quick to import.
"""

from nemo_like.rewards.built_in import exact_match, last_word, math
from nemo_like.rewards.digests import code_digests

__all__ = ["code_digests", "exact_match", "last_word", "math"]
