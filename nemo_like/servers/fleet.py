"""A job's servers from its start to its end: those of `rollout.urls`, or else its own.

They are started before the trainer loads its weights, so that both load at the same time.
"""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config import Config
from nemo_like.config.sampler import SamplerConfig
from nemo_like.errors import UserError
from nemo_like.models.skeleton import text_config
from nemo_like.models.source import ModelSource
from nemo_like.models.tokenizer import has_tokenizer
from nemo_like.servers.completions import really_reports_routing
from nemo_like.servers.kinds import Server, ServerFacts, ServerSetup, server_kind
from nemo_like.servers.launch import OwnServers, find_program
from nemo_like.servers.pool import ServerPool

logger = logging.getLogger(__name__)


def prepare_for_servers(rollout: SamplerConfig, source: ModelSource) -> None:
    """Before the ranks start: refuse what cannot work, and set what NCCL reads only once."""
    kind = server_kind(rollout.name)
    kind.check_options(rollout.options or {})
    if getattr(source.hf_config, "quantization_config", None):
        raise UserError(
            f"rollout={rollout.name}: a server would keep the weights of {source.name} quantised, "
            "and could not take the trained ones. Use the model in bf16, or rollout=native."
        )
    if rollout.urls and source.derivation is not None:
        raise UserError(
            "With model.add_tokens, or an adapter as model.name, the servers of rollout.urls "
            "would have another tokenizer or other tensors than the job. Let the job start its own "
            "servers. Or run task=prepare, copy the model that it names with `cp -rL`, and give "
            "the copy both to the servers and as model.name, without model.add_tokens."
        )
    if rollout.starts_servers and find_program(rollout) is None:
        raise UserError(
            f"rollout.program={rollout.program} is not found. Install the server in an environment "
            "of its own and give the path of its program, or name running servers in "
            "rollout.urls. See docs/servers.md."
        )
    for name, value in kind.ENVIRONMENT.items():
        os.environ.setdefault(name, value)


class Fleet:
    """All ranks use it as a context manager."""

    def __init__(
        self, config: Config, source: ModelSource, longest_sample: int, run_dir: Path
    ) -> None:
        self.config = config.rollout
        self._job_config = config
        self._source = source
        self._longest_sample = longest_sample
        self._log_dir = run_dir / "servers"
        self._closing = ExitStack()
        self._facts: dict[str, ServerFacts] = {}
        sampling = config.algorithm.needs.sampling
        assert sampling
        self._insists_on_routing = sampling.replay_routing
        may_replay = sampling.replay_routing is not False
        self.reports_routing = may_replay and bool(source.architecture.routed_layers)

    def __enter__(self) -> Self:
        kind = server_kind(self.config.name)
        own = OwnServers()
        with ExitStack() as closing:
            closing.callback(own.close)
            urls = self.config.urls
            self._key = os.environ.get(kind.KEY_VARIABLE, "").strip()
            if self.config.starts_servers:
                self._key = from_all_ranks(secrets.token_hex(32))[0]
                urls = own.start(self.config, self._setup, self._log_dir)
                text = "Starting %d rollout server(s), whose logs are in %s"
                logger.info(text, len(urls), self._log_dir)
            servers = [kind(url, self._key) for url in urls]
            self.pool = ServerPool(servers, self.config.timeout_s, own)
            closing.callback(self.pool.close)
            if self.config.urls:  # A mistyped address shows before any weights load.
                self.connect()
            self._closing = closing.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def on_close(self, action: Callable[[], None]) -> None:
        self._closing.callback(action)

    def connect(self) -> dict[str, ServerFacts]:
        """Wait until the servers are ready, and check that they suit the job. By URL."""
        if self._facts:
            return self._facts
        self.pool.wait_for_own_servers(self._job_config.trainer.timeout_s)
        self.pool.agree(stops_for_signal=self.config.starts_servers)
        facts = self.pool.ask_each(self._describe) if own_rank() == 0 else {}
        self.pool.agree()
        self._facts = from_all_ranks(facts)[0]
        for url, of_server in self._facts.items():
            self._check(url, of_server)
        logger.info("Sampling on %s.", ", ".join(self._facts))
        return self._facts

    async def _describe(self, server: Server) -> ServerFacts:
        facts = await server.describe()
        if self.reports_routing and facts.reports_routing:
            reports = await really_reports_routing(self._source.architecture, server)
            return replace(facts, reports_routing=reports)
        return facts

    def _check(self, url: str, facts: ServerFacts) -> None:
        if facts.longest_sample < self._longest_sample:
            raise UserError(
                f"The rollout server {url} takes samples of up to {facts.longest_sample} tokens, "
                f"and a prompt with its completion can have {self._longest_sample}. Give it a "
                "longer context and a larger cache, or lower data.max_length."
            )
        if self.reports_routing and not facts.reports_routing:
            text = f"The rollout server {url} does not report the experts that it chooses"
            if self._insists_on_routing:
                raise UserError(
                    f"{text}. See docs/servers.md#running-servers, or set "
                    "algorithm.replay_routing=false."
                )
            logger.info("%s, so training chooses them again.", text)
            self.reports_routing = False

    def _setup(self, host: str, port: int, private_dir: Path) -> ServerSetup:
        return ServerSetup(
            model=self._source.folder,
            text_config=text_config(self._source.hf_config),
            has_tokenizer=has_tokenizer(self._source.folder),
            trust_remote_code=self._source.trust_remote_code,
            device=self._job_config.device,
            precision=self._job_config.precision,
            tp=self.config.tp,
            reports_routing=self.reports_routing,
            host=host,
            port=port,
            key=self._key,
            private_dir=private_dir,
            options=self.config.options or {},
            longest_sample=self._longest_sample,
        )
