"""metrics.jsonl and wandb: nothing is lost, and nothing is uploaded against wandb's settings."""

import errno
import fcntl
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nemo_like.engine import model
from tests.harness import read_jsonl, write_jsonl
from tests.scenarios.test_wandb import history, read_records

KEY = "0" * 40


@pytest.fixture
def server(tmp_path):
    """A wandb server that refuses everyone, and the environment of a user whose server it is."""
    requests = []

    class Refuse(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(401)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.requests = requests
        server.env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        server.env |= {"HOME": str(tmp_path), "WANDB_MODE": None, "WANDB_API_KEY": None}
        yield server
        server.shutdown()


def write_settings(folder, lines):
    (folder / "wandb").mkdir()
    (folder / "wandb/settings").write_text(f"[default]\n{lines}\n")


def wandb_files(run):
    return sorted(run.run_dir.glob("wandb/offline-run-*/*.wandb"))


def described(records):
    return next(record["run"] for record in records if record["type"] == "run")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_command_keeps_a_logged_in_users_run_local(train, server, tmp_path, mode):
    write_settings(tmp_path, "project = theirs\nentity = team\nrun_name = named")
    subprocess.run([sys.executable, "-m", "wandb", mode], cwd=tmp_path, check=True)
    run = train("logger=wandb", "logger.timeout_s=2", env=server.env | {"WANDB_API_KEY": KEY})
    assert server.requests == [] and len(run.steps) == 3
    runs = [described(read_records(path)) for path in wandb_files(run)]
    names = [(run["project"], run["entity"], run["display_name"]) for run in runs]
    assert names == ([("theirs", "team", "named")] if mode == "offline" else [])


@pytest.mark.parametrize("netrc", [f"default login user password {KEY}", None])
def test_wandbs_own_lookup_finds_the_login(train, server, tmp_path, netrc):
    if netrc:
        (tmp_path / ".netrc").write_text(netrc)
        (tmp_path / ".netrc").chmod(0o600)
    run = train("logger=wandb", "logger.timeout_s=2", env=server.env)
    assert ("/graphql" in server.requests) == bool(netrc)
    [path] = wandb_files(run)
    assert history(read_records(path)) == run.metrics


def _forbid_loading():
    model.load_weights = None


@pytest.mark.parametrize(
    ("override", "env", "named"),
    [
        ("logger.project=team/project", {}, "logger.entity"),
        (f"logger.project={'x' * 129}", {}, "logger.project"),
        ("seed=0", {"WANDB_PROJECT": "team/project"}, "WANDB_PROJECT: Invalid project"),
        ("seed=0", {"WANDB_RUN_ID": "a/b"}, "WANDB_RUN_ID"),
        ("seed=0", {"WANDB_MODE": "of"}, "WANDB_MODE: Input should be 'online'"),
    ],
    ids=["slash", "long", "WANDB_PROJECT", "WANDB_RUN_ID", "WANDB_MODE"],
)
def test_what_wandb_would_refuse_is_refused_first(train, server, override, env, named):
    run = train("logger=wandb", override, env=server.env | env, prepare=_forbid_loading, status=2)
    assert named in run.output and "Traceback" not in run.output


def test_a_settings_file_that_wandb_would_skip_is_refused(train, server, tmp_path):
    write_settings(tmp_path, "mode = offline\nproject = team/project")
    run = train("logger=wandb", env=server.env | {"WANDB_API_KEY": KEY}, status=2)
    assert "wandb/settings" in run.output and server.requests == []


def test_replayed_steps_reach_wandb_and_the_run_can_be_appended_to(train, rows, tmp_path):
    validation = write_jsonl(tmp_path / "validation.jsonl", rows[:2])
    options = ["logger=wandb", "checkpoint.every=1", f"data.validation={validation}"]
    run = train(*options, "trainer.stop_after=2", "trainer.validate_every=1")
    shutil.rmtree(run.run_dir / "checkpoints/step-000002")
    train(*options, "optim.lr=0.01", "trainer.validate_every=1")
    first, second = (read_records(path) for path in wandb_files(run))
    assert [row["step"] for row in history(first) + history(second)] == [0, 1, 2, 2, 3]
    assert history(first)[:2] + history(second) == run.metrics
    assert described(second)["run_id"] == described(first)["run_id"]
    assert described(second)["resume"]


def test_a_table_of_mixed_types_is_logged(train, tmp_path):
    (tmp_path / "mixed.py").write_text(
        "def score(completion_ids, log_extra, **_):\n"
        "    for name in ('detail', 'reward_detail'):\n"
        "        log_extra(name, [0.5, 'unparsable', [1], True] * (len(completion_ids) // 4))\n"
        "    return [sum(ids) / 100 for ids in completion_ids]\n"
    )
    questions = write_jsonl(tmp_path / "questions.jsonl", [{"question": "1?", "answer": "1"}] * 2)
    options = ["model.name=tiny", f"data.train={questions}", "algorithm=grpo", "logger=wandb"]
    options += ["algorithm.rewards=[mixed.py:score]", "algorithm.group_size=4"]
    run = train(*options, "algorithm.max_new_tokens=2", "packing.max_tokens=null")
    [path] = run.run_dir.glob("wandb/offline-*/files/media/table/*.json")
    table = json.loads(path.read_text())
    [column] = (index for index, name in enumerate(table["columns"]) if "reward_detail" in name)
    assert {row[column] for row in table["data"]} == {"0.5", "unparsable", "[1]", "True"}


def test_results_without_a_checkpoint_are_set_aside(train, tmp_path):
    ours = [
        "metrics.jsonl",
        "completions/train-step-000001.jsonl",
        "eval-step-000000/metrics.jsonl",
    ]
    theirs = ["completions/my-step-notes.jsonl", "completions/best-step-9.jsonl", "eval-data/a.csv"]
    for name in ours + theirs:
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(tmp_path / "run" / name, [{"step": 1, "from": name}])
    run = train()
    assert [row["step"] for row in run.metrics] == [1, 2, 3] and "earlier-1" in run.output
    for folder, names in ((run.run_dir / "earlier-1", ours), (run.run_dir, theirs)):
        assert [read_jsonl(folder / name)[0]["from"] for name in names] == names


def test_half_a_line_loses_no_step(train):
    run = train("trainer.stop_after=2")
    before, path = run.metrics, run.run_dir / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-100])
    assert train().metrics[:2] == before and len(run.metrics) == 3


def test_lines_that_cannot_be_restored_are_reported(train):
    run = train("trainer.stop_after=2")
    (run.run_dir / "metrics.jsonl").write_text('{"step": 1, "train/lo')
    assert "the first being step 1" in train().output


def _without_flock():
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    fcntl.flock = refuse


def test_a_second_job_is_refused_without_flock(start, train):
    train("task=prepare")
    first = start("trainer.max_steps=100000", prepare=_without_flock).wait_for("step 1/")
    try:
        second = train("trainer.max_steps=2", prepare=_without_flock, status=2)
    finally:
        first.process.kill()
    assert "in use by a running job" in second.output and "Warning" not in first.output


@pytest.mark.parametrize("task", ["prepare", "preview"])
def test_escape_codes_in_a_data_file_do_not_reach_the_terminal(train, tmp_path, task):
    row = {"question": "a\x1b[2J", "answer": "b\x9b2J", "\x1b]0;title\x07": "unused"}
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    output = train(f"task={task}", "model.name=tiny", f"data.train={data}").output
    assert "title" in output and not set(output) & set("\x1b\x07\x9b")
