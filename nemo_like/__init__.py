"""Post-training of Hugging Face language models on megatron-core.

The public Python API is the names here (docs/python.md) and those in `algorithms/api.py`.
docs/internals.md says how the packages fit together. Every child process imports this file, so it
must need only the standard library.
"""

from nemo_like import rewards
from nemo_like.api import RunResult, run
from nemo_like.errors import RunError, UserError

__all__ = ["RunError", "RunResult", "UserError", "rewards", "run"]
