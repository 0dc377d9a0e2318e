"""Telling whether a reward's code has changed between two jobs of a run.

Checkpoints store these hashes, so that a resumed run can say that its rewards are not the same.
"""

from collections.abc import Iterable

from nemo_like.user_code.sources import source_digest


def code_digests(specs: Iterable[str]) -> dict[str, str]:
    """By entry of algorithm.rewards. Built-in rewards, and code that is missing, have none."""
    digests = {}
    for spec in specs:
        source = spec.rpartition(":")[0]
        if source and (digest := source_digest(source)):
            digests[spec] = digest
    return digests
