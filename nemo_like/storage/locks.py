"""Locks between processes and hosts, which neither a dead holder nor its children keep.

A lock is a `flock`, which the kernel frees when its holder dies. Some cluster file systems have no
`flock`. There it is a lease: a file that the holder keeps touching, and that another process may
take over once the holder is known to be dead or has stopped touching it.
"""

import errno
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

logger = logging.getLogger(__name__)

LEASE_S = 30.0  # A holder that has not renewed its lease for this long counts as dead.
_RENEWALS_PER_LEASE = 15
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_held_for_life: list[filelock.BaseFileLock] = []


@contextmanager
def locked(path: Path, wait_s: float | None = None) -> Iterator[None]:
    """Hold the lock for the block.

    Raises `TimeoutError` if a live process still has it after `wait_s` seconds.
    """
    lock = _acquire(path, wait_s)
    try:
        yield
    finally:
        lock.release()


def hold(path: Path, wait_s: float | None = None) -> None:
    """Like `locked`, until this process ends."""
    _held_for_life.append(_acquire(path, wait_s))


def _acquire(path: Path, wait_s: float | None) -> filelock.BaseFileLock:
    # filelock's own fallback covers only ENOSYS, and waits for ever for a holder on a dead host.
    lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=-1 if wait_s is None else wait_s)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _acquire_lease(path.with_name(f"{path.name}.lease"), wait_s)
    return lock


def _acquire_lease(path: Path, wait_s: float | None) -> filelock.BaseFileLock:
    started = time.monotonic()
    first_renewal = _last_renewal(path)

    def should_give_up() -> bool:
        # Until the lease is renewed its holder may be dead, so the wait goes on past `wait_s`.
        if wait_s is None or time.monotonic() - started < wait_s:
            return False
        return _last_renewal(path) not in (None, first_renewal)

    lease = filelock.SoftFileLease(
        path,
        lease_duration=LEASE_S,
        heartbeat_interval=LEASE_S / _RENEWALS_PER_LEASE,
        on_compromise=_end_process,
        thread_local=False,
    )
    lease.acquire(
        timeout=-1 if wait_s is None else wait_s + 2 * LEASE_S, cancel_check=should_give_up
    )
    return lease


def _last_renewal(path: Path) -> int | None:
    try:
        with path.open("rb") as file:  # Opening it makes NFS ask the server, not its cache.
            return os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None


def _end_process(loss: "filelock.LeaseCompromise") -> None:
    """A holder that was suspended for longer than its lease must not write beside its successor."""
    logger.error(
        "Lost the lock %s (%s). Stopping, as another job may have taken over.",
        loss.lock_file,
        loss.reason,
    )
    os._exit(1)
