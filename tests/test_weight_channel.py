"""The broadcast of weights over real NCCL. SGLang's GPU build is too large to bring to every host.

So a second process stands in for the server's rank, and joins the group through torch as it does.
"""

import asyncio
import multiprocessing
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from nemo_like import cli
from nemo_like.config.sampler import SamplerConfig
from nemo_like.servers.channel import Bucket, WeightChannel
from nemo_like.servers.kinds import ServerError, ServerFacts
from nemo_like.servers.sglang import SglangServer
from tests import harness
from tests.simulated_gpu import state

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.fixture(autouse=True)
def _real_nccl():
    if state.device.installed:
        pytest.skip("the simulated device has no NCCL")


def _become(role, gpu):
    """NCCL lets two processes share a GPU if each claims a host of its own."""
    cli._set_environment()
    os.environ.update(SglangServer.ENVIRONMENT, NCCL_HOSTID=role)
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(gpu)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def _bucket(seed):
    """It is larger than NCCL's buffers, so the sender has to wait for the receiver."""
    generator = torch.Generator("cuda").manual_seed(seed)
    random = partial(torch.randn, generator=generator, device="cuda")
    return Bucket({"odd": random(3).bfloat16(), "large": random(2**24), "small": random(5, 7)})


def _serve(pipe, fault):
    _become("server", torch.cuda.device_count() - 1)
    groups = {}
    while True:
        route, request = pipe.recv()
        answer, name = None, request.get("group_name")
        if route == "/init_weights_update_group":
            store = dist.TCPStore(request["master_address"], request["master_port"])
            groups[name], _ = dist.distributed_c10d._new_process_group_helper(
                *(2, 1, [], dist.Backend(request["backend"]), dist.PrefixStore(name, store)),
                group_name=name,
                timeout=dist.default_pg_timeout,
            )
        elif route == "/update_weights_from_distributed":
            label, backend = request["weight_version"], name.rpartition("-")[2]
            if (fault, label) == ("dies", "2"):
                os.kill(os.getpid(), signal.SIGKILL)
            if (fault, backend) == ("refuses NCCL", "nccl"):
                pipe.send(ServerError("has another release of NCCL"))
                continue
            expected = _bucket(int(label)).data
            received = torch.zeros_like(expected)
            groups[name].broadcast([received]).wait()
            answer = (backend, torch.equal(received, expected))
        pipe.send(answer)


class StandIn(SglangServer):
    def __init__(self, fault):
        super().__init__("http://127.0.0.1:1", None)
        self.received = []
        self._pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")  # CUDA has not started yet.
        fork.Process(target=_serve, args=(theirs, fault), daemon=True).start()

    async def _call(self, route, request=None):
        try:
            self._pipe.send((route, request))
            answer = await asyncio.to_thread(self._pipe.recv)
        except (EOFError, OSError):
            raise ServerError("does not answer") from None
        if isinstance(answer, ServerError):
            raise answer
        if answer:
            self.received.append(answer)


def _send_twice(backend, fault):
    server = StandIn(fault)
    _become("trainer", 0)
    facts = ServerFacts("cuda", is_fp32=False, ranks=1, longest_sample=8, reports_routing=False)
    channel = WeightChannel(server, facts, torch.device("cuda", 0), SamplerConfig(backend=backend))
    try:
        for label in (1, 2):
            asyncio.run(channel.send(_bucket(label), str(label), is_first=True))
    except ServerError:
        channel.abort()
    torch.cuda.synchronize()  # It would wait for ever for a broadcast that is still running.
    print(f"Received {server.received}. The GPU computes {torch.ones(3, device='cuda').sum():.0f}.")


@pytest.mark.parametrize(
    ("backend", "fault", "arrivals"),
    [
        ("auto", None, ["nccl", "nccl"]),
        ("gloo", None, ["gloo", "gloo"]),
        ("auto", "refuses NCCL", ["gloo", "gloo"]),
        ("auto", "dies", ["nccl"]),
    ],
)
def test_weights_arrive_whole_and_no_fault_stops_the_gpu(tmp_path, backend, fault, arrivals):
    launch = harness.Launch(partial(_send_twice, backend, fault), [], tmp_path, _own_gpus())
    received = [(way, True) for way in arrivals]
    assert f"Received {received}. The GPU computes 3." in launch.finish().output


def _own_gpus():
    """A launch that is no job would otherwise be given none."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
