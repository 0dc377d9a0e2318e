"""Sending sampled tokens from the ranks that decoded them to the ranks that train on them.

Every rank knows the plan and each trajectory's length, so it can work out the size of every message
for itself. A rank therefore sends at most its own trajectories, and receives only those that it
trains on, however many ranks there are.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from nemo_like.engine.topology import Topology
from nemo_like.sample import Sample, Trajectory

_TAG = 2  # Sets these messages apart from activations, which take the same group on a CPU.


def deliver(
    samples: Sequence[Sample | Trajectory], dp_ranks: Mapping[int, int], topology: Topology
) -> dict[int, Sample]:
    """The samples that this rank trains on, by number. `dp_ranks` says where each is trained.

    The ranks with the same TP rank and pipeline stage exchange among themselves, on the host. Each
    of them belongs to another replica, and has the tokens that its replica decoded.
    """
    own_replica = topology.replicas.rank()
    held: dict[int, Sample] = {}
    outgoing: dict[int, list[Sample]] = defaultdict(list)  # By replica.
    incoming: dict[int, dict[int, Trajectory]] = defaultdict(dict)
    for number, dp_rank in dp_ranks.items():
        sample = samples[number]
        is_trained_here = dp_rank == topology.dp.rank()
        if isinstance(sample, Sample):  # Every rank has it already.
            if is_trained_here:
                held[number] = sample
            continue
        source = topology.replica_of(sample.owner)
        if source == own_replica:
            assert sample.sample is not None
            for replica in topology.replicas_of_dp_rank(dp_rank):
                if replica == own_replica:
                    held[number] = sample.sample
                else:
                    outgoing[replica].append(sample.sample)
        elif is_trained_here:
            incoming[source][number] = sample
    return held | _exchange(outgoing, incoming, topology)


def _exchange(
    outgoing: Mapping[int, Sequence[Sample]],
    incoming: Mapping[int, Mapping[int, Trajectory]],
    topology: Topology,
) -> dict[int, Sample]:
    """One message for each pair of replicas that has something to pass on."""
    peers = dist.get_process_group_ranks(topology.replicas)
    transfers = []
    buffers = {}
    for replica, trajectories in incoming.items():
        size = sum(map(_encoded_size, trajectories.values()))
        buffers[replica] = np.empty(size, np.int32)
        transfers.append(dist.irecv(torch.from_numpy(buffers[replica]), peers[replica], tag=_TAG))
    for replica, samples in outgoing.items():
        transfers.append(dist.isend(torch.from_numpy(_encode(samples)), peers[replica], tag=_TAG))
    for transfer in transfers:
        assert transfer is not None
        transfer.wait()
    received: dict[int, Sample] = {}
    for replica, trajectories in incoming.items():
        received |= _decode(buffers[replica], trajectories)
    return received


def _encoded_size(trajectory: Trajectory) -> int:
    return (2 + trajectory.routing_columns) * len(trajectory) + trajectory.target_count


def _encode(samples: Sequence[Sample]) -> NDArray[np.int32]:
    """Each sample's ids, its labels, the bits of its logprobs and its routing, end to end."""
    arrays = []
    for sample in samples:
        assert sample.sampler_logprobs is not None
        arrays += [sample.input_ids, sample.labels, sample.sampler_logprobs.view(np.int32)]
        if sample.routing is not None:
            arrays.append(sample.routing.ravel().astype(np.int32))
    return np.concatenate(arrays)


def _decode(buffer: NDArray[np.int32], trajectories: Mapping[int, Trajectory]) -> dict[int, Sample]:
    samples = {}
    for number, trajectory in trajectories.items():
        length = len(trajectory)
        ends = [length, 2 * length, 2 * length + trajectory.target_count, _encoded_size(trajectory)]
        input_ids, labels, logprobs, experts, buffer = np.split(buffer, ends)
        routing = experts.reshape(length, -1).astype(np.int16) if len(experts) else None
        samples[number] = Sample(input_ids, labels, logprobs.view(np.float32), routing)
    return samples
