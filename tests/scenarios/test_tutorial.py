"""docs/tutorial.md works as written: its own commands are run, and its promises are checked."""

import json
import os
import re
import signal
import socket
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.harness import read_jsonl, wait_until
from tests.manual import assert_printed_as_quoted, code_blocks, run_block, start_shell


def test_the_tutorial_goes_from_a_csv_file_to_a_served_model(tmp_path):
    # Unpacking fails if the page gains a block that this test does not run.
    (
        write_tickets,
        first_preview,
        preview,
        train,
        write_new_tickets,
        evaluate,
        show_mistakes,
        serve,
        ask,
    ) = code_blocks("tutorial.md")

    run_block(write_tickets, tmp_path)
    assert_printed_as_quoted(first_preview, run_block(first_preview, tmp_path, status=2))
    assert_printed_as_quoted(preview, run_block(preview, tmp_path))

    check_training(train, tmp_path)

    run_block(write_new_tickets, tmp_path)
    check_evaluation(evaluate, show_mistakes, tmp_path)

    port = free_port()
    for block in (serve, ask):
        block.code = block.code.replace("8000", port)
        block.quoted_output = block.quoted_output.replace("8000", port)
    with running_server(serve, tmp_path) as server:
        assert_printed_as_quoted(ask, run_block(ask, tmp_path))
        assert hosts_of_sockets(server) == {"127.0.0.1"}


def check_training(train, folder):
    output = run_block(train, folder)
    assert "data.train: 6 rows are held out for validation." in output
    assert "Finished 15 steps." in output
    for name in ("hf/config.json", "checkpoints", "wandb"):
        assert (folder / "router" / name).exists()

    losses = {}
    for row in read_jsonl(folder / "router/metrics.jsonl"):
        if "val/loss" in row:
            losses[row["step"]] = row["val/loss"]
    quoted = dict(re.findall(r"step (\d+)/.*val/loss (\S+)", train.quoted_output))
    assert list(map(str, losses)) == list(quoted)
    # Another CPU rounds differently, or trains in fp32, so the later figures need only be near.
    assert losses[0] == pytest.approx(float(quoted["0"]), rel=0.02)
    assert losses[15] == pytest.approx(float(quoted["15"]), abs=0.3)
    assert losses[0] > losses[5] > losses[15]


def check_evaluation(evaluate, show_mistakes, folder):
    output = run_block(evaluate, folder)
    assert "Evaluated step 15 of router on 6 rows of new_tickets.csv." in output
    (metrics,) = read_jsonl(folder / "router/eval-step-000015/metrics.jsonl")
    right = round(6 * metrics["val/accuracy"])
    assert right >= 5

    mistakes = run_block(show_mistakes, folder).splitlines()
    assert len(mistakes) == 6 - right
    for mistake in map(json.loads, mistakes):
        assert mistake["completion"] in {"billing", "shipping", "accounts"} - {mistake["answer"]}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextmanager
def running_server(serve, folder):
    log = folder / "server.log"
    ready = serve.quoted_output.strip()
    with log.open("w") as file, start_shell(serve.code, folder, file) as shell:
        try:
            wait_until(lambda: ready in log.read_text() or shell.poll() is not None)
            assert_printed_as_quoted(serve, log.read_text())
            yield psutil.Process(shell.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def hosts_of_sockets(server):
    """The addresses at both ends of every internet socket that the server's processes hold."""
    hosts = set()
    for process in [server, *server.children(recursive=True)]:
        for connection in process.net_connections("inet"):
            hosts.add(connection.laddr.ip)
            if connection.raddr:
                hosts.add(connection.raddr.ip)
    return hosts
