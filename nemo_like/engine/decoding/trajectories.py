"""From the completions that each replica has to the trajectories that every rank knows of.

The ranks tell each other only a few numbers about each completion, such as its length.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.engine.decoding.sequences import FinishedSequence
from nemo_like.engine.topology import Topology
from nemo_like.interfaces import Key, Request
from nemo_like.sample import Trajectory

Finished = dict[Key, FinishedSequence]


def share_trajectories(
    finished: Finished,
    own_requests: Mapping[int, Request],
    topology: Topology,
    weights_version: int,
    routing_columns: int,
) -> list[list[Trajectory]]:
    """Every request's group. Only those of this replica, which are `finished`, have tokens."""
    owned = {}
    if topology.leads_weights:
        for key, sequence in finished.items():
            prompt_length = len(sequence.sample) - sequence.completion_length
            owned[key] = Trajectory(
                prompt_length=prompt_length,
                completion_length=sequence.completion_length,
                target_count=sequence.sample.target_count,
                truncated=sequence.truncated,
                entropy=sequence.entropy,
                weights_version=weights_version,
                owner=own_rank(),
                sample=None,
                unshared_length=prompt_length - len(own_requests[key[0]].prompt),
            )
    trajectories: dict[Key, Trajectory] = {}
    for share in from_all_ranks(owned):
        trajectories |= share
    groups = defaultdict(list)
    for key in sorted(trajectories):
        sample = finished[key].sample if key in finished else None
        groups[key[0]].append(
            replace(trajectories[key], sample=sample, routing_columns=routing_columns)
        )
    return list(groups.values())
