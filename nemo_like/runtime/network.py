"""What gloo needs in order to connect the ranks of several nodes.

Its defaults fail on common clusters: it runs out of open files, or listens where no other node can
reach it.
"""

import ipaddress
import os
import resource
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

from nemo_like.runtime.world import World


def allow_many_sockets() -> None:
    """Each gloo group keeps a socket to each of its ranks, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it will not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def choose_gloo_interface(store: dist.Store, world: World) -> None:
    """gloo listens where the host's name points, which on Debian and Ubuntu is often loopback.

    Then it gets the interface over which this node reaches the first one.
    """
    if world.size == world.local_size:
        return
    master, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if world.rank and not world.local_rank:
        # The first node may know even its own name only as loopback, so the others tell it.
        store.set("master_address", route_to(master, port)[1])
    if "GLOO_SOCKET_IFNAME" in os.environ or _host_name_is_reachable():
        return
    routed_address, _ = route_to(store.get("master_address").decode(), port)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == routed_address for entry in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def own_address() -> str:
    """The address at which the job's other nodes reach this one, as they do for gloo."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for entry in psutil.net_if_addrs().get(interface, []):
        if entry.family == socket.AF_INET:
            return entry.address
    return socket.gethostbyname(socket.gethostname())


def _host_name_is_reachable() -> bool:
    try:
        address = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_loopback


def route_to(host: str, port: int) -> tuple[str, str]:
    """This machine's address and the host's. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0], probe.getpeername()[0]
