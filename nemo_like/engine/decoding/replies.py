"""Bringing the tool replies of episodes to all the ranks of a replica.

Only the replica's owner runs the tools. They take any time, so the owner decides in which burst's
report a reply counts as arrived, and the other ranks learn of it there.
"""

from collections import defaultdict
from concurrent.futures import Future

import numpy as np
import torch
import torch.distributed as dist

from nemo_like.engine.decoding.batching import DecodingBatch
from nemo_like.engine.topology import Topology
from nemo_like.interfaces import Episodes, Key, Request
from nemo_like.sample import Tokens


def begin_episodes(
    episodes: Episodes, requests: dict[int, Request], topology: Topology
) -> dict[int, Request]:
    """The replica's requests, with the prompts that their episodes begin with."""
    begun = [episodes.begin(requests if topology.leads_weights else {})]
    tp, pp, host = topology.tp, topology.pp, torch.device("cpu")
    if tp.size() > 1 and topology.has_last_stage:
        dist.broadcast_object_list(begun, group=tp, group_src=0, device=host)
    if pp.size() > 1:
        dist.broadcast_object_list(begun, group=pp, group_src=pp.size() - 1, device=host)
    return begun[0]


class ReplyRelay:
    """Replies travel as one array, in which each follows its episode's key and its length."""

    def __init__(self, episodes: Episodes | None) -> None:
        """Only the owner is given the episodes."""
        self._episodes = episodes
        self._asked: dict[DecodingBatch, dict[Key, Future[Tokens]]] = defaultdict(dict)

    def ask(self, batch: DecodingBatch) -> None:
        """Hand over the turns that have stopped since the last call."""
        if self._episodes is None:
            return
        asked = self._asked[batch]
        for key, sequence in batch.paused.items():
            if key not in asked:
                asked[key] = self._episodes.respond(key, sequence.tokens[sequence.turn_start :])

    def take_arrived(self, batch: DecodingBatch) -> Tokens:
        asked = self._asked[batch]
        parts = [np.empty(0, np.int32)]
        for key in [key for key in asked if asked[key].done()]:
            reply = asked.pop(key).result()
            parts += [np.array([*key, len(reply)], np.int32), reply]
        return np.concatenate(parts)

    def deliver(self, batch: DecodingBatch, replies: Tokens) -> None:
        while len(replies):
            request, member, length = replies[:3].tolist()
            batch.resume((request, member), replies[3 : 3 + length])
            replies = replies[3 + length :]
