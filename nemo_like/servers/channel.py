"""A process group of rank 0 and one server, over which weights are broadcast.

Each server has a group of its own, so that one that dies takes no other with it. The groups are
not registered with torch.distributed, whose groups all lie within the job's ranks.
"""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.config.sampler import SamplerConfig
from nemo_like.runtime.network import route_to
from nemo_like.servers.kinds import Server, ServerError, ServerFacts

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_S = 0.001
_ON_NCCL_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_ONLY_THE_GROUP = "2"  # By default, torch ends the whole process.


class Bucket:
    """Tensors whose bytes lie end to end, for one broadcast."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # With the widest types first, each tensor starts at a multiple of its own type's size.
        names = sorted(tensors, key=lambda name: -tensors[name].element_size())
        self.tensors = {name: torch.empty_like(tensors[name], device="meta") for name in names}
        parts = [tensors[name].contiguous().view(-1).view(torch.uint8) for name in names]
        self.data = parts[0] if len(parts) == 1 else torch.cat(parts)


class WeightChannel:
    """It turns to gloo if the first broadcast over NCCL fails.

    NCCL refuses to connect two of its releases, and a server's torch is seldom the trainer's.
    """

    def __init__(
        self, server: Server, facts: ServerFacts, device: torch.device, config: SamplerConfig
    ) -> None:
        self._server = server
        self._size = 1 + facts.ranks
        self._device = device
        tries_nccl = config.backend == "auto" and device.type == facts.device == "cuda"
        self._backend = "nccl" if tries_nccl else "gloo"
        self._may_turn_to_gloo = tries_nccl
        self._timeout = timedelta(seconds=config.timeout_s)
        self._group: Any = None

    async def send(self, bucket: Bucket, label: str, is_first: bool) -> None:
        """The first bucket of an update begins it."""
        may_turn_to_gloo, self._may_turn_to_gloo = self._may_turn_to_gloo, False
        try:
            await self._send(bucket, label, is_first)
        except ServerError as error:
            if not may_turn_to_gloo:
                raise
            logger.info(
                "Warning: the weights take the slower way through the hosts, because over NCCL %s "
                "%s. See docs/servers.md#requests-and-weights.",
                self._server.url,
                error,
            )
            self.abort()
            await self.leave()
            self._backend, self._group = "gloo", None
            await self._send(bucket, label, is_first)

    async def leave(self) -> None:
        """A server that goes on running should not keep the group's memory."""
        with suppress(ServerError):
            await self._server.leave_group(self._backend)

    def abort(self) -> None:
        """A broadcast to a server that has gone would keep NCCL's kernel running for ever."""
        if self._backend == "nccl" and self._group is not None:
            self._group.abort()

    async def _send(self, bucket: Bucket, label: str, is_first: bool) -> None:
        if self._group is None:
            await self._open()
        if is_first:
            await self._server.begin_update()
        data = bucket.data if self._backend == "nccl" else bucket.data.cpu()
        request = self._server.receive_weights(bucket.tensors, label, self._backend)
        await _both(request, partial(self._broadcast, self._group, data))

    async def _open(self) -> None:
        """The store listens only at the address over which this machine reaches the server."""
        url = urlsplit(self._server.url)
        host, _ = route_to(url.hostname or "", url.port or 80)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        group_store = self._server.group_store(store, self._backend)
        create = partial(_gloo_group, group_store, self._size, host, self._timeout)
        if self._backend == "nccl":
            create = partial(_nccl_group, group_store, self._size)
        joining = self._server.join_group(host, port, self._size, self._backend)
        self._group = await _both(joining, create)

    def _broadcast(self, group: Any, data: Tensor) -> None:
        if data.is_cuda:  # A new thread would use GPU 0.
            torch.cuda.set_device(self._device)
        work = group.broadcast([data], dist.BroadcastOptions())
        # NCCL's `wait` would make all of training's kernels wait for the server.
        while not work.is_completed():
            time.sleep(_POLL_S)
        work.wait()


def _gloo_group(store: dist.Store, size: int, host: str, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = timeout
    return gloo(store, 0, size, options)


def _nccl_group(store: dist.Store, size: int) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    before = os.environ.get(_ON_NCCL_ERROR)
    os.environ[_ON_NCCL_ERROR] = _ABORT_ONLY_THE_GROUP  # A group reads it when it is made.
    try:
        return nccl(store, 0, size, heartbeat.GROUP_TIMEOUT)
    finally:
        del os.environ[_ON_NCCL_ERROR]
        if before is not None:
            os.environ[_ON_NCCL_ERROR] = before


async def _both(request: Awaitable[None], own_part: Callable[[], T]) -> T:
    """Ask the server for its part of a collective. Ours runs in a thread, as it may never end."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(own_part())
        except Exception as error:
            outcome.set_exception(ServerError(f"could not be sent the weights ({error!r})"))

    threading.Thread(target=run, daemon=True).start()
    await asyncio.gather(request, asyncio.wrap_future(outcome))  # The first failure ends this.
    return outcome.result()
