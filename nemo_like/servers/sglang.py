"""SGLang's command line and HTTP routes, as of its release 1.0. See `kinds.Server`.

SGLang itself is never imported, as it pins other releases of torch and transformers than ours.
"""

import base64
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from ssl import SSLContext
from typing import Any, ClassVar

import httpx2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import PrefixStore, Store

from nemo_like.config.sampler import option_name
from nemo_like.errors import UserError
from nemo_like.interfaces import Sampling
from nemo_like.sample import Tokens
from nemo_like.servers.kinds import Completion, ServerError, ServerFacts, ServerSetup

# The job sets these itself. Its keys would also be logged with the config.
_OWN_OPTIONS = {
    *("model", "model-path", "host", "port", "device", "config", "api-key", "admin-api-key"),
    *("tp", "tp-size", "tensor-parallel-size", "base-gpu-id"),
    *("dp", "dp-size", "data-parallel-size", "pp-size", "pipeline-parallel-size"),
}
_FLUSH_WAIT_S = 60  # A health check may still be running, and only an idle server can flush.
_CONTEXT_MARGIN = 6  # SGLang takes no sample that reaches these last tokens of its context.


class SglangServer:
    KEY_VARIABLE: ClassVar[str] = "SGLANG_ADMIN_API_KEY"
    # SGLang turns this off, and NCCL cannot connect two processes that differ in it.
    ENVIRONMENT: ClassVar[Mapping[str, str]] = {"NCCL_CUMEM_ENABLE": "0"}

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._job = f"nemo-like-{secrets.token_hex(4)}"  # An earlier job may have left its groups.
        self._completing = 0  # The requests for completions that await their answers.

    @staticmethod
    def check_options(options: Mapping[str, Any]) -> None:
        for name in options:
            if option_name(name) in _OWN_OPTIONS:
                raise UserError(
                    f"rollout.options cannot set {name}, because the job does. Remove it. "
                    "rollout.servers and rollout.tp set the numbers of servers and of their GPUs."
                )

    @staticmethod
    def command(setup: ServerSetup) -> tuple[list[str], dict[str, str]]:
        keys = setup.private_dir / "keys.yaml"
        keys.write_text(json.dumps({"api-key": setup.key, "admin-api-key": setup.key}))
        can_report = hasattr(setup.text_config, "num_experts_per_tok")  # Or it fails to start.
        options = {
            "model-type": "llm",
            "model-path": setup.model,
            "skip-tokenizer-init": not setup.has_tokenizer,
            "trust-remote-code": setup.trust_remote_code,
            "device": setup.device,
            "dtype": "float32" if setup.precision == "fp32" else "bfloat16",
            "tp-size": setup.tp,
            "enable-return-routed-experts": setup.reports_routing and can_report,
            "host": setup.host,
            "port": setup.port,
            "config": keys,
        }
        environment = {
            "SGLANG_HOST_IP": setup.host,
            # Its ranks would otherwise meet at a port that is open to every network.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{setup.private_dir / 'store'}",
        }
        context = getattr(setup.text_config, "max_position_embeddings", 0)
        fills_context = 0 <= context - setup.longest_sample < _CONTEXT_MARGIN
        if context and fills_context:  # No token will lie beyond the model's own context.
            options["context-length"] = setup.longest_sample + _CONTEXT_MARGIN
            environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        options |= {option_name(name): value for name, value in setup.options.items()}
        arguments = ["serve"]
        for name, value in options.items():
            if value is True:
                arguments.append(f"--{name}")
            elif isinstance(value, list):
                arguments += [f"--{name}", *map(str, value)]
            elif isinstance(value, dict):
                arguments += [f"--{name}", json.dumps(value)]
            elif value is not False and value is not None:
                arguments += [f"--{name}", str(value)]
        return arguments, environment

    async def is_ready(self) -> bool:
        try:
            return (await self._send("/ready")).is_success
        except ServerError:
            return False

    async def is_working(self) -> bool:
        if not self._completing:  # All its episodes are waiting for their tools.
            return True
        # An idle server passes the health check too, although it must have lost our requests.
        answer = await self._call("/v1/loads")
        with _reading("/v1/loads"):
            requests = sum(
                load["num_running_reqs"] + load["num_waiting_reqs"] for load in answer["loads"]
            )
        return requests > 0 and (await self._send("/health_generate")).is_success

    async def describe(self) -> ServerFacts:
        info = await self._call("/server_info")
        with _reading("/server_info"):
            if info["pp_size"] > 1 or info["dp_size"] > 1:
                raise ServerError(
                    "has --pp-size or --dp-size above 1, and then cannot take weights by "
                    "broadcast. Use --tp-size, or several servers"
                )
            return ServerFacts(
                device=info["device"],
                is_fp32=info["dtype"] in ("float", "float32"),
                ranks=info["tp_size"],
                longest_sample=info["max_req_input_len"],
                reports_routing=info["enable_return_routed_experts"],
            )

    async def complete(self, prompt: Tokens, count: int, sampling: Sampling) -> list[Completion]:
        settings = {
            "n": count,  # The server computes the prompt once for all of them.
            "max_new_tokens": sampling.room_after(len(prompt)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": sorted(sampling.stop_ids),
            "stop": list(sampling.stop_strings) or None,
            "no_stop_trim": True,
            "skip_special_tokens": False,
        }
        request = {
            "input_ids": prompt.tolist(),
            "sampling_params": settings,
            "return_logprob": True,
            "return_routed_experts": sampling.reports_routing,
        }
        self._completing += 1
        try:
            answer = await self._call("/generate", request)
        finally:
            self._completing -= 1
        with _reading("/generate"):
            return [_completion(one, sampling) for one in (answer if count > 1 else [answer])]

    async def logprobs(self, tokens: Tokens) -> NDArray[np.float32]:
        request = {
            "input_ids": tokens.tolist(),
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        answer = await self._call("/generate", request)
        with _reading("/generate"):
            return _logprobs(answer["meta_info"]["input_token_logprobs"][1:])

    async def join_group(self, host: str, port: int, size: int, backend: str) -> None:
        with suppress(ServerError):  # A job that was killed may have left an update open.
            await self._call("/end_weight_update", {})
        request = {
            "master_address": host,
            "master_port": port,
            "rank_offset": 1,
            "world_size": size,
            "group_name": self._group_name(backend),
            "backend": backend,
        }
        await self._call("/init_weights_update_group", request)

    def group_store(self, store: Store, backend: str) -> Store:
        """SGLang adds the first prefix, and torch the other two."""
        group = self._group_name(backend)
        for prefix in (group, f"{group}/", "cuda/" if backend == "nccl" else "cpu/"):
            store = PrefixStore(prefix, store)
        return store

    async def leave_group(self, backend: str) -> None:
        await self._call("/destroy_weights_update_group", {"group_name": self._group_name(backend)})

    async def begin_update(self) -> None:
        await self._call("/begin_weight_update", {})

    async def receive_weights(
        self, tensors: Mapping[str, Tensor], label: str, backend: str
    ) -> None:
        request = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "group_name": self._group_name(backend),
            "load_format": "flattened_bucket",
            "flush_cache": False,
            "weight_version": label,
        }
        await self._call("/update_weights_from_distributed", request)

    async def end_update(self) -> None:
        await self._call("/end_weight_update", {})
        self._require_success(await self._send(f"/flush_cache?timeout={_FLUSH_WAIT_S}", {}))

    def _group_name(self, backend: str) -> str:
        return f"{self._job}-{backend}"

    async def _call(self, route: str, request: dict[str, Any] | None = None) -> Any:
        response = await self._send(route, request)
        self._require_success(response)
        with _reading(route):
            return response.json()

    async def _send(self, route: str, request: dict[str, Any] | None = None) -> httpx2.Response:
        """The caller limits the time. A proxy from the environment would get to see the key."""
        method = "GET" if request is None else "POST"
        try:
            async with httpx2.AsyncClient(timeout=None, trust_env=False, verify=_tls()) as client:
                url = self.url.rstrip("/") + route
                return await client.request(method, url, json=request, headers=self._headers)
        except httpx2.HTTPError as error:
            raise ServerError(f"does not answer ({str(error) or type(error).__name__})") from None

    def _require_success(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        text = f"answered {response.url.path} with {response.status_code}: {response.text[:500]}"
        if response.status_code in (401, 403):
            text += (
                f". Start it with --admin-api-key, and give this job that key in "
                f"{self.KEY_VARIABLE}"
            )
        raise ServerError(text)


def _completion(answer: dict[str, Any], sampling: Sampling) -> Completion:
    meta = answer["meta_info"]
    reason = meta["finish_reason"]
    if reason["type"] not in ("stop", "length"):
        raise ServerError(f"gave up a completion: {reason}")
    routing = None
    if sampling.reports_routing:
        routing = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32).astype(np.int16)
    return Completion(
        tokens=np.array(answer["output_ids"], np.int32),
        logprobs=_logprobs(meta["output_token_logprobs"]),
        truncated=reason["type"] == "length",
        weights_label=meta["weight_version"],
        routing=routing,
    )


def _logprobs(entries: list[list[Any]]) -> NDArray[np.float32]:
    """An entry is a logprob, a token id and a text. A logprob of null becomes NaN."""
    return np.array([entry[0] for entry in entries], np.float32)


@contextmanager
def _reading(route: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise ServerError(f"did not answer {route} as SGLang 1.0 does ({error!r})") from None


@cache
def _tls() -> SSLContext:
    """Each client would otherwise read the certificates again."""
    return httpx2.create_ssl_context()
