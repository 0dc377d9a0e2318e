"""Replays the ranks' traces under the strictest ordering that CUDA and NCCL allow.

- A device runs one kernel at a time, in launch order, whatever their streams.
- A collective, send or receive ends only once all its partners have started. Nothing is buffered.
- A batch of sends and receives is one kernel.
- The first use of a communicator, or of one direction between two of its ranks, blocks the host
  until its own device is idle and its partners have come as far.
- A host synchronisation waits for every kernel. gloo blocks the host when it is waited for.

What finishes under these rules finishes under every laxer one.
"""

from collections import Counter, defaultdict, deque


def _communicator(rank, event):
    """A send or receive outside a batch has a communicator of its own, for that pair."""
    alone = event["peer"] is not None and event["batch"] is None
    members = sorted((rank, event["peer"])) if alone else event["ranks"]
    return (event["nccl"], event["group"], alone, event["tag"]), tuple(members)


def _channel(rank, event):
    """Operations match in order within a channel. It is a name, and the ranks that take part."""
    name, members = _communicator(rank, event)
    if event["peer"] is None:
        return (name, "collective"), members
    return (name, "send"), (rank, event["peer"])[:: 1 if event["op"] == "send" else -1]


class _Rank:
    def __init__(self, number, events, arrived):
        self.number, self._arrived = number, arrived
        self.steps, self.kernels, self.meetings = deque(), deque(), {}
        self._connected, counts, previous = set(), Counter(), None
        for event in events:
            if "group" in event:
                channel = _channel(number, event)
                counts[channel] += 1
                self.meetings[event["id"]] = (counts[channel], *channel), event
            if event.get("batch") is not None and event["batch"] == previous:
                self.steps[-1].append(event)
            elif event["op"] != "new_group":
                self.steps.append([event])
            previous = event.get("batch")

    def _meet(self, meetings):
        """Arrive at these meetings, and say whether everyone else has."""
        for meeting in meetings:
            self._arrived[meeting].add(self.number)
        return all(self._arrived[meeting] == set(meeting[-1]) for meeting in meetings)

    def _meetings_of(self, events):
        return [self.meetings[event["id"]][0] for event in events]

    def _connect(self, events):
        communicator = {("created", *_communicator(self.number, events[0]))}
        channels = {("connected", *_channel(self.number, event)) for event in events}
        for needed in (communicator - self._connected, channels - self._connected):
            if needed and (self.kernels or not self._meet(needed)):
                return False
            self._connected |= needed
        return True

    def _host_passes(self, events):
        first = events[0]
        if first["op"] == "sync":
            return not self.kernels
        if first["op"] == "wait":
            meeting, operation = self.meetings[first["id"]]
            return operation["nccl"] or self._meet([meeting])
        if not first["nccl"]:
            self._meet(self._meetings_of(events))
        elif self._connect(events):
            self.kernels.append(events)
        else:
            return False
        return True

    def run(self):
        while True:
            if self.kernels and self._meet(self._meetings_of(self.kernels[0])):
                self.kernels.popleft()
            elif self.steps and self._host_passes(self.steps[0]):
                self.steps.popleft()
            else:
                return

    def describe(self):
        places = [f"rank {self.number}:"]
        for name, queue in (("host", self.steps), ("device", self.kernels)):
            for event in queue[0] if queue else []:
                peer = "" if event.get("peer") is None else f" with rank {event['peer']}"
                places.append(f"{name} in {event['op']}{peer} at {event['at']};")
        return " ".join(places)


def _find_mismatch(ranks):
    """NCCL does not notice partners that disagree: it hangs, or moves the wrong bytes."""
    first_seen = {}
    for rank in ranks:
        for meeting, event in rank.meetings.values():
            other = first_seen.setdefault(meeting, event)
            same_kind = event["peer"] is not None or event["op"] == other["op"]
            if not same_kind or event["sizes"] != other["sizes"]:
                return f"Partners disagree: {other} and {event}"
    return None


def find_deadlock(traces):
    """A description of where the ranks get stuck, or None. `traces` has each rank's events."""
    arrived = defaultdict(set)
    ranks = [_Rank(number, events, arrived) for number, events in sorted(traces.items())]
    if mismatch := _find_mismatch(ranks):
        return mismatch
    before, now = None, ()
    while before != now:
        for rank in ranks:
            rank.run()
        waiting = sum(len(rank.steps) + len(rank.kernels) for rank in ranks)
        before, now = now, (waiting, sum(map(len, arrived.values())))
    stuck = [rank.describe() for rank in ranks if rank.steps or rank.kernels]
    return "\n".join(["Deadlock:", *stuck]) if stuck else None
