"""slurm/train.sbatch on a real SLURM: with the trainer, then with a stand-in for the rare paths."""

import os
import sys

import pytest

from tests.cluster import gated
from tests.cluster.programs import run
from tests.cluster.slurm import two_nodes
from tests.harness import ROOT, read_jsonl, write_jsonl


@pytest.fixture(scope="module")
def _cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.clear()


@pytest.fixture
def folder(tmp_path):
    """Where the job is submitted from."""
    (tmp_path / "my runs").mkdir()
    return tmp_path / "my runs"


def test_job_saves_before_the_time_limit_requeues_and_finishes(cluster, folder):
    gated.set_up(folder)
    job = cluster.submit(folder, "--nodes=2 --time=60", *gated.OVERRIDES)
    job.wait_until(lambda: gated.all_ranks_are("held", folder, 2))
    # The script's own warning is now due.
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    job.wait_until(lambda: "Stopping for a signal" in job.log)
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.wait_until(lambda: "Saved step 1" in job.log)
    gated.release(folder)
    job.finish("COMPLETED", restarts=1)

    assert list((folder / "outputs").iterdir()) == [run_dir := job.run_dir]
    assert gated.steps(run_dir) == list(range(1, gated.STEPS + 1))
    assert all("tokens/dp_rank_1" in row for row in read_jsonl(run_dir / "metrics.jsonl"))
    assert (run_dir / "hf" / "config.json").exists()
    assert len({path.name for path in run_dir.glob("wandb/*/run-*.wandb")}) == 1
    for rank in range(2):
        assert gated.arguments(folder, rank)[1:] == gated.OVERRIDES
    # The log holds both attempts, and the second did not start over.
    first, second = job.log.split("attempt 2")
    assert f"step 1/{gated.STEPS}" in first and f"step {gated.STEPS}/" not in first
    assert f"step 1/{gated.STEPS}" not in second and f"step {gated.STEPS}/" in second


def test_prepared_hub_model_trains_without_a_network(cluster, folder):
    write_jsonl(folder / "rows.jsonl", [{"question": "1+1?", "answer": "2"}] * 2)
    overrides = "model=smollm2_135m", "data.train=rows.jsonl", "cache_dir=cache", "logger=none"
    run(sys.executable, ROOT / "train.py", "task=prepare", *overrides, cwd=folder)
    prepared = sorted((folder / "cache" / "data").iterdir())
    no_other_cache = {"HF_HOME": str(folder / "none"), "HF_HUB_CACHE": str(folder / "none")}
    job = cluster.submit(folder, "--nodes=2", *overrides, "parallel.pp=2", env=no_other_cache)
    job.finish("COMPLETED")
    (row,) = read_jsonl(job.run_dir / "metrics.jsonl")
    assert row["train/loss"] < 6  # Random weights give 10.8.
    assert sorted((folder / "cache" / "data").iterdir()) == prepared


@pytest.mark.parametrize(("gpus", "status"), [("--gpus-per-task=1", 0), ("--gpus-per-node=1", 2)])
def test_bare_srun_trains_on_its_gpus_or_not_at_all(cluster, folder, base, gpus, status):
    """Each task sees one simulated GPU: its own, or the same as the other."""
    program = sys.executable, "-m", "tests.simulated_gpu", *base, "precision=auto"
    srun = "srun", "--nodes=1", "--ntasks=2", gpus
    cluster.run(*srun, *program, cwd=folder, env={"PYTHONPATH": str(ROOT)}, status=status)
    if status == 0:
        row = read_jsonl(folder / "run/metrics.jsonl")[-1]
        assert "train/mfu" in row and "tokens/dp_rank_1" in row
    assert (folder / "run").exists() == (status == 0)


def test_a_sweep_runs_each_job_on_all_of_sruns_ranks(cluster, folder, base):
    sweep = "-m", *base, "trainer.max_steps=1", "run_dir=null", "parallel.pp=1,2"
    cluster.submit(folder, "--nodes=2", *sweep).finish("COMPLETED")
    paths = sorted(folder.glob("outputs/*/*/metrics.jsonl"))
    [in_parallel], [in_stages] = map(read_jsonl, paths)
    assert "tokens/dp_rank_1" in in_parallel and "tokens/dp_rank_1" not in in_stages
    assert in_parallel["train/loss"] == pytest.approx(in_stages["train/loss"])


_ON_A_TERMINAL = """
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("srun", ["srun", "--ntasks=2", "--pty", *sys.argv[2:]])
os.write(terminal, sys.argv[1].encode())
try:
    while os.read(terminal, 4096):
        pass
except OSError:
    os.waitpid(pid, 0)
"""


@pytest.mark.parametrize("is_typed", [True, False])
def test_a_command_typed_in_a_shell_of_srun_is_no_rank(cluster, folder, is_typed):
    (folder / "world.py").write_text(
        "import os\nfrom nemo_like.runtime.world import find_world\n"
        "world = find_world()\n"
        "print(world and world.size, file=open('size-' + os.environ['SLURM_PROCID'], 'w'))\n"
    )
    command = f"{sys.executable} world.py; exit\n"
    arguments = (command, "bash", "--norc") if is_typed else ("", "bash", "-c", command)
    env = {"PYTHONPATH": str(ROOT)}
    cluster.run(sys.executable, "-c", _ON_A_TERMINAL, *arguments, cwd=folder, env=env)
    assert (folder / "size-0").read_text() == ("None\n" if is_typed else "2\n")


def test_cancelled_job_saves_and_does_not_requeue(cluster, folder):
    gated.set_up(folder)
    job = cluster.submit(folder, "--nodes=2", *gated.OVERRIDES)
    job.wait_until(lambda: gated.all_ranks_are("held", folder, 2))
    cluster.run("scancel", job.id)  # SIGTERM to every process, wandb's service among them.
    log = job.finish("CANCELLED").log
    assert "Saved step 1" in log and "not requeueing" in log, log


def test_bad_config_fails_the_job_with_status_2(cluster, folder):
    job = cluster.submit(folder, "--nodes=2 --ntasks-per-node=2", "trainer.batch_sise=4")
    assert "Did you mean trainer.batch_size" in job.finish("FAILED").log
    assert job["ExitCode"] == "2:0"


@pytest.fixture
def stand_in(cluster, folder):
    """Submit a job whose `nemo-like` is these lines of shell."""

    def submit(options, lines, *overrides, env=None):
        program = folder / "bin" / "nemo-like"
        program.parent.mkdir()
        program.write_text(
            "#!/bin/bash\n"
            "marker=${1#trainer.stop_marker=} attempt=${SLURM_RESTART_COUNT:-0}\n"
            "hold() { touch held-$SLURM_PROCID; while :; do sleep 0.1; done; }\n" + lines
        )
        program.chmod(0o755)
        env = {"PATH": f"{program.parent}:{os.environ['PATH']}", **(env or {})}
        return cluster.submit(folder, options, *overrides, env=env)

    return submit


def test_signal_before_there_is_a_handler_requeues(cluster, folder, stand_in):
    job = stand_in("--nodes=2", "((attempt)) || hold")
    job.wait_until(lambda: gated.all_ranks_are("held", folder, 2))
    cluster.run("scancel", "--signal=USR1", job.id)
    job.finish("COMPLETED", restarts=1)


def test_signal_to_one_task_reaches_its_rank(stand_in):
    # With cgroups SLURM signals only the task, and not what it started.
    lines = 'trap "touch $marker; exit" USR2; ((attempt)) && exit; sleep 1; kill -USR2 $PPID; hold'
    stand_in("--nodes=1", lines).finish("COMPLETED", restarts=1)


@pytest.mark.parametrize("lines", ["touch $marker; exit 138", "printf 0 >$marker"])
def test_job_that_never_finishes_a_step_gives_up(stand_in, lines):
    job = stand_in("--nodes=1", lines)
    assert "Raise --time" in job.finish("FAILED", restarts=2).log


@pytest.mark.parametrize(("failure", "status"), [("exit 1", 1), ("kill -KILL $$", 137)])
def test_failure_does_not_requeue_though_srun_then_signals_the_rest(stand_in, failure, status):
    lines = f"""
        trap "touch $marker; exit 143" TERM
        ((SLURM_PROCID)) && hold
        until [[ -e held-1 ]]; do sleep 0.1; done
        {failure}
    """
    assert stand_in("--nodes=2", lines).finish("FAILED")["ExitCode"] == f"{status}:0"


def test_job_that_may_not_requeue_fails_and_says_how_to_resume(stand_in):
    assert "submit again" in stand_in("--no-requeue", "touch $marker").finish("FAILED").log


def test_array_task_requeues_only_itself(cluster, folder, stand_in):
    lines = """
        echo $SLURM_ARRAY_TASK_ID >> started
        ((SLURM_ARRAY_TASK_ID == 0 || attempt)) || touch $marker
    """
    job = stand_in("--array=0-1%1", lines)
    job.id += "_1"  # The last task, which has the array's own id.
    job.finish("COMPLETED", restarts=1)
    assert (folder / "started").read_text().split() == ["0", "1", "1"]


@pytest.mark.parametrize(
    ("options", "per_node", "gpus", "threads"),
    [
        ("--nodes=2", 1, "", 1),
        ("--nodes=2 --ntasks-per-node=2 --cpus-per-task=2", 2, "", 2),
        ("--nodes=2 --gpus-per-node=2", 2, "0,1", 1),
        ("--nodes=2 --gres=gpu:2 --exclusive", 2, "0,1", 2),
        ("--nodes=2 --gpus-per-node=2 --cpus-per-gpu=2", 2, "0,1", 2),
        ("--nodes=2 --gpus-per-node=2 --cpus-per-task=4", 2, "0,1", 2),
        ("--gpus=4", 2, "0,1", 1),
        ("--ntasks=4 --gpus-per-task=1", 2, "0,1", 1),
        ("--nodes=2 --gpus-per-node=2 --ntasks-per-node=2", 2, "0,1", 1),
        ("--nodes=2 --gpus-per-node=2 --ntasks-per-node=1", 1, "0,1", 1),
    ],
)
def test_tasks_follow_the_gpus_unless_asked_for(folder, stand_in, options, per_node, gpus, threads):
    lines = 'echo "$SLURMD_NODENAME|$CUDA_VISIBLE_DEVICES|$OMP_NUM_THREADS|$2" >task-$SLURM_PROCID'
    stand_in(options, lines).finish("COMPLETED")
    device = "device=cuda" if gpus else ""
    expected = [f"{node}|{gpus}|{threads}|{device}\n" for node in ("n1", "n2")] * per_node
    assert sorted(path.read_text() for path in folder.glob("task-*")) == sorted(expected)


@pytest.mark.parametrize(
    ("overrides", "tasks"), [("rollout=sglang", 2), ("rollout=sglang rollout.urls=[http://a:1]", 4)]
)
def test_the_jobs_own_servers_leave_fewer_gpus_for_tasks(folder, stand_in, overrides, tasks):
    lines = "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES >task-$SLURM_PROCID"
    stand_in("--nodes=2 --gpus-per-node=2", lines, *overrides.split()).finish("COMPLETED")
    seen = sorted(path.read_text() for path in folder.glob("task-*"))
    assert seen == sorted(["n1 0,1\n", "n2 0,1\n"] * (tasks // 2))


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("--gpus=3", "--gpus-per-node"),
        ("--nodes=2 --gpus-per-node=2 --ntasks=4", "--ntasks-per-node=2"),
    ],
)
def test_uneven_allocation_is_refused(stand_in, options, cure):
    assert f"Use {cure}" in stand_in(options, "").finish("FAILED").log


def test_hydra_options_do_not_split_the_overrides(folder, stand_in):
    job = stand_in("", 'printf "%s\\n" "$@" >arguments', "--config-dir", "my conf", "seed=1")
    job.finish("COMPLETED")
    *options, marker, seed = (folder / "arguments").read_text().splitlines()
    assert (options, seed) == (["--config-dir", "my conf"], "seed=1")
    assert marker.startswith("trainer.stop_marker=")


def test_hydras_submitit_launcher_runs_a_sweep_on_two_nodes(cluster, folder, base):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2"]
    sweep = [*base, *launcher, "run_dir=null", "trainer.max_steps=1", "parallel.pp=1,2", "-m"]
    cluster.run(sys.executable, ROOT / "train.py", *sweep, cwd=folder, env={"PYTHONPATH": ROOT})
    [sweep_dir] = (folder / "outputs").iterdir()
    [in_parallel], [in_stages] = map(read_jsonl, sorted(sweep_dir.glob("*/metrics.jsonl")))
    assert "tokens/dp_rank_1" in in_parallel and "tokens/dp_rank_1" not in in_stages
    assert in_parallel["train/loss"] == pytest.approx(in_stages["train/loss"])
