"""Real SGLang servers as a user would start them, and a proxy that makes one misbehave."""

import json
import os
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import psutil

from nemo_like.user_code.program import KeptProgram
from tests.harness import ROOT, wait_until

PROGRAM = ROOT / ".venv-sglang" / "bin" / "sglang-on-cpu"
GATE = ROOT / "tests" / "cluster" / "gate.py"  # A reward that holds the second step.
KEY = "the-key-of-the-tests"
WITH_KEY = {"SGLANG_ADMIN_API_KEY": KEY}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sampling_on(*servers):
    return ["rollout=sglang", f"rollout.urls=[{','.join(server.url for server in servers)}]"]


class RunningServer:
    def __init__(self, model_dir, log, *options):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [PROGRAM, "serve", "--model-type", "llm", "--model-path", model_dir, *options]
        command += ["--device", "cpu", "--dtype", "float32", "--port", port]
        self._program = KeptProgram(list(map(str, command)), os.environ | WITH_KEY, log)

    def __enter__(self):
        def is_ready():
            assert not self._program.has_ended(), self._program.log.read_text()
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{self.url}/ready").is_success

        wait_until(is_ready)
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        self._program.kill()

    def scheduler(self):
        """The process that computes. The one that answers requests is another."""
        family = psutil.Process(self._program._keeper.pid).children(recursive=True)
        return next(process for process in family if "sglang::schedul" in process.name())

    def logprobs(self, ids):
        request = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}}
        request |= {"return_logprob": True, "logprob_start_len": 0}
        answer = httpx2.post(f"{self.url}/generate", json=request, timeout=60).json()
        return [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]


@contextmanager
def proxy(server, meddle, edit_answer=bytes):
    """`meddle(route, request)` may change the request, or return a status to answer with."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = json.loads(body) if body else None
            status, content = meddle(self.path, request), b"planted"
            if status is None:
                headers = {"Authorization": self.headers["Authorization"]}
                url = server.url + self.path
                try:
                    answer = httpx2.request(
                        self.command, url, json=request, headers=headers, timeout=30
                    )
                except httpx2.TransportError:
                    return  # The connection closes, as the server's own did.
                status, content = answer.status_code, edit_answer(answer.content)
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = forward

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        front.url = f"http://127.0.0.1:{front.server_port}"
        threading.Thread(target=front.serve_forever, daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()


def asks_for_completions(route, request):
    return route == "/generate" and request["sampling_params"]["max_new_tokens"] > 0
