"""Agreeing to cut work short. Ranks hear of a request to stop at different times.

A rank that left a pass on its own would leave the others waiting in a collective.
"""

import torch
import torch.distributed as dist

from nemo_like import heartbeat
from nemo_like.collectives import on_any_rank
from nemo_like.engine.topology import Topology


def stage_is_interrupted(topology: Topology) -> bool:
    """The same answer on all the ranks that one stage's forward pass makes talk to each other."""
    interrupted = torch.tensor(int(heartbeat.should_interrupt()))
    for group in (topology.tp, topology.replicas if topology.ep.size() > 1 else topology.cp):
        if group.size() > 1:
            dist.all_reduce(interrupted, group=group)
    return bool(interrupted)


def raise_if_interrupted() -> None:
    """On all ranks or on none. A request is never withdrawn, so no skipped work goes unnoticed."""
    if heartbeat.is_interruptible() and on_any_rank(heartbeat.stop_requested())[0]:
        raise heartbeat.Interrupted
