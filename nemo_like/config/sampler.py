"""The `rollout` keys: which sampler draws the completions, and where its servers are."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from nemo_like.config.fields import setting, settings
from nemo_like.errors import UserError

_KEYS_OF_OWN_SERVERS = ("servers", "tp", "program", "options")


@dataclass(frozen=True)
class SamplerConfig:
    """Where completions are sampled. All but the name are for servers. See docs/servers.md."""

    name: str = setting(
        "native",
        "The built-in sampler, or SGLang's servers. The group `rollout=` sets it.",
        choices=["native", "sglang"],
    )
    max_staleness: int = setting(
        0,
        "How many steps old the weights that sampled a rollout may be. A step's updates count as "
        "one. Above 0, sampling and scoring overlap with training.",
        low=0,
    )
    urls: list[str] = setting(
        [], "Running servers, such as `[http://node7:30000]`. Without any, the job starts its own."
    )
    servers: int = setting(1, "The number of servers that the job starts on each node.", low=1)
    tp: int = setting(1, "The number of GPUs that each of those servers takes.", low=1)
    program: str = setting("sglang", "The name or the path of the program that starts a server.")
    options: Any = setting(
        None,
        "A mapping of further options for that program, such as `'{mem_fraction_static:0.8}'`.",
    )
    timeout_s: float = setting(
        300.0,
        "A server is given up after this many seconds without progress. One that the job starts "
        "has `trainer.timeout_s` to load.",
        low=2,
        high=1e7,
    )
    bucket_gb: float = setting(
        0.5,
        "Weights travel to the servers in buckets of this many GiB, or of one larger tensor.",
        low=0,
    )
    backend: str = setting(
        "auto",
        "What broadcasts the weights. Between GPUs `auto` is NCCL, unless its first broadcast "
        "fails. Otherwise it is gloo, which goes through the hosts' memory.",
        choices=["auto", "gloo"],
    )
    logprob_tolerance: float | None = setting(
        None,
        "The run stops if, after an update, a server's logprobs differ from the trainer's by more "
        "than this on average.",
        automatic="0.001 if both compute in fp32, or else 0.5",
        low=0,
    )

    @property
    def uses_servers(self) -> bool:
        return self.name != "native"

    @property
    def starts_servers(self) -> bool:
        return self.uses_servers and not self.urls

    @property
    def gpus_per_node(self) -> int:
        """Those that the job's own servers take away from training."""
        return self.servers * self.tp if self.starts_servers else 0

    @property
    def has_remote_urls(self) -> bool:
        hosts = {urlsplit(url).hostname for url in self.urls}
        return not hosts <= {"localhost", "127.0.0.1", "::1"}

    def check(self) -> None:
        if not self.uses_servers and (changed := self._changed()):
            raise UserError(
                f"rollout.{changed[0]} is for servers, and the built-in sampler has none. Add "
                "rollout=sglang."
            )
        if self.urls and (changed := self._changed(_KEYS_OF_OWN_SERVERS)):
            raise UserError(
                f"rollout.{changed[0]} is for servers that the job starts, and rollout.urls names "
                "running ones. Remove one of the two."
            )
        if not isinstance(self.options, dict | None):
            raise UserError("rollout.options must be a mapping, as {mem_fraction_static:0.8} is.")
        for url in self.urls:
            _check_url(url)
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise UserError("rollout.urls names a server twice. List each once.")

    def _changed(self, among: Collection[str] | None = None) -> list[str]:
        defaults = SamplerConfig()
        keys = [key for key, value, _ in settings(self) if value != getattr(defaults, key)]
        return [key for key in keys if among is None or key in among]


def option_name(name: str) -> str:
    """A key of rollout.options as a server's command line spells it, without the leading dashes."""
    return str(name).replace("_", "-").lstrip("-")


def _check_url(url: str) -> None:
    if "@" in url:
        raise UserError(
            "rollout.urls holds a password, which would be logged with the config. Remove it, and "
            "give the server's key in the environment (docs/servers.md#running-servers)."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(f"rollout.urls holds {url}. Write an address such as http://node7:30000.")
