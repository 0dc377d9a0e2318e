"""From the completions that each replica has to the trajectories that every rank knows of.

The ranks tell each other only a few numbers about each completion, such as its length.
"""

from collections.abc import Sequence

from nemo_like.collectives import from_all_ranks
from nemo_like.engine.decoding.sequences import FinishedSequence
from nemo_like.engine.topology import Topology
from nemo_like.interfaces import Request
from nemo_like.sample import Trajectory

# By the index of the request, and then of the completion within its group.
Finished = dict[tuple[int, int], FinishedSequence]


def share_trajectories(
    finished: Finished,
    requests: Sequence[Request],
    count: int,
    topology: Topology,
    weights_version: int,
    routing_columns: int,
) -> list[list[Trajectory]]:
    """Every request's group. Only those of this replica, which are `finished`, have tokens."""
    owned = {}
    if topology.leads_weights:
        for key, sequence in finished.items():
            owned[key] = (sequence.completion_length, sequence.truncated, sequence.entropy)
    trajectories = {}
    for owner, share in enumerate(from_all_ranks(owned)):
        for key, (length, truncated, entropy) in share.items():
            trajectories[key] = Trajectory(
                prompt_length=len(requests[key[0]].prompt),
                completion_length=length,
                target_count=length,
                truncated=truncated,
                entropy=entropy,
                weights_version=weights_version,
                owner=owner,
                sample=finished[key].sample if key in finished else None,
                routing_columns=routing_columns,
            )
    groups = []
    for request in range(len(requests)):
        groups.append([trajectories[request, member] for member in range(count)])
    return groups
