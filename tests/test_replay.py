"""The replay finds the deadlocks that NCCL can have, and passes what is sound."""

from tests.simulated_gpu.replay import find_deadlock


def trace(*steps, ranks=(0, 1)):
    """From steps such as "send 1", "allreduce a", "gloo a", "sync" and "send 1 + recv 1"."""
    events = []
    for batch, step in enumerate(steps):
        for part in step.split(" + "):
            op, _, argument = part.partition(" ")
            event = {"op": op, "at": "here", "id": len(events)}
            if op != "sync":
                peer = int(argument) if op in ("send", "recv") else None
                event |= {"group": argument if peer is None else "pp", "ranks": ranks, "peer": peer}
                event |= {"nccl": op != "gloo", "tag": None, "sizes": None}
                event["batch"] = None if peer is None else batch
            events.append(event)
            if op == "gloo":
                events.append({"op": "wait", "at": "here", "id": event["id"]})
    return events


WARM = "allreduce a", "allreduce b", "send {0} + recv {0}"


def replayed(first, second):
    """After every communicator has been used once."""
    warm = [[step.format(peer) for step in WARM] for peer in (1, 0)]
    return find_deadlock({0: trace(*warm[0], *first), 1: trace(*warm[1], *second)})


def test_sound_orders_pass():
    assert replayed(["send 1", "recv 1", "sync"], ["recv 0", "send 0", "sync"]) is None
    assert replayed(["send 1 + recv 1"], ["send 0", "recv 0"]) is None
    # The host does not wait for NCCL, so it reaches gloo.
    assert replayed(["allreduce a", "gloo c"], ["gloo c", "allreduce a"]) is None


def test_two_ranks_that_both_send_first():
    found = replayed(["send 1", "recv 1"], ["send 0", "recv 0"])
    assert "rank 0: device in send with rank 1" in found


def test_two_communicators_in_opposite_orders():
    assert "Deadlock" in replayed(["allreduce a", "allreduce b"], ["allreduce b", "allreduce a"])


def test_a_host_that_waits_for_its_device_before_gloo():
    found = replayed(["allreduce a", "sync", "gloo c"], ["gloo c", "allreduce a"])
    assert "host in sync" in found


def test_a_first_use_blocks_the_host():
    assert "Deadlock" in replayed(["allreduce new", "gloo c"], ["gloo c", "allreduce new"])


def test_a_collective_that_one_rank_skips():
    assert "rank 0: device in allreduce" in replayed(["allreduce a"], [])


def test_partners_that_disagree():
    assert "disagree" in replayed(["allreduce a"], ["broadcast a"])
    sender, receiver = trace("send 1"), trace("recv 0")
    sender[0]["sizes"], receiver[0]["sizes"] = ["4 torch.float32"], ["8 torch.float32"]
    assert "disagree" in find_deadlock({0: sender, 1: receiver})
