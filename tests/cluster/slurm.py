"""A real SLURM with two nodes, in namespaces of its own.

Its only network is loopback, and all of its processes end with the namespaces' first one.
"""

import os
import re
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.cluster.programs import TIMEOUT_S, require, run
from tests.harness import ROOT

SCRIPT = ROOT / "slurm" / "train.sbatch"

_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire.
AuthInfo=socket={0}/munge.socket,cred_expire=10
MessageTimeout=60
BatchStartTimeout=60
KillWait=120
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MinJobAge=3600
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4 Gres=gpu:2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=4 Gres=gpu:2
PartitionName=test Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP
"""

_BOOT = """\
set -e
hostname localhost
mount --bind hosts /etc/hosts
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, glibc resolves nothing for SLURM.
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \\
    --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -c
slurmd -N n1
slurmd -N n2
echo up
read
"""


def _poll(condition, explain):
    deadline = time.monotonic() + TIMEOUT_S / 2
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


class Cluster:
    def __init__(self, pid, env):
        self._pid, self._env = pid, env

    def run(self, *command, cwd="/", env=None, status=0):
        enter = "nsenter", f"--target={self._pid}", "--net", "--pid", "--mount", "--uts"
        env = self._env | (env or {})
        return run(*enter, "env", f"--chdir={cwd}", *command, env=env, status=status)

    def submit(self, cwd, options, *overrides, env=None):
        command = "sbatch", "--parsable", *options.split(), SCRIPT, *overrides
        return Job(self, self.run(*command, cwd=cwd, env=env).strip(), cwd)

    def clear(self):
        self.run("scancel", "--partition=test")
        queue = lambda: self.run("squeue", "--noheader")  # noqa: E731
        _poll(lambda: not queue(), queue)


class Job:
    def __init__(self, cluster, id, cwd):
        self._cluster, self.id, self._cwd = cluster, id, cwd

    @property
    def log(self):
        return "".join(path.read_text() for path in self._cwd.glob(f"slurm-{self.id}.out"))

    @property
    def run_dir(self):
        [folder] = self._cwd.glob(f"outputs/slurm-{self.id}-*")
        return folder

    def __getitem__(self, field):
        shown = self._cluster.run("scontrol", "show", "job", self.id)
        return re.search(rf"\b{field}=(\S+)", shown)[1]

    def _ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def wait_until(self, condition):
        _poll(lambda: condition() or self._ended(), lambda: self.log)
        assert condition(), self.log

    def finish(self, state, restarts=0):
        _poll(lambda: self._ended() or int(self["Restarts"]) > restarts, lambda: self.log)
        assert (self["JobState"], int(self["Restarts"])) == (state, restarts), self.log
        return self


@contextmanager
def two_nodes():
    require("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")
    # Not under pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder = Path(name)
        (folder / "slurm.conf").write_text(_CONF.format(folder))
        (folder / "hosts").write_text("127.0.0.1 localhost n1 n2\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for index in range(2):  # SLURM takes any device for a GPU, even /dev/null.
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        foreign = "SLURM_", "SBATCH_", "NEMO_LIKE_", "MASTER_", "OMP_NUM_THREADS"
        env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        env["SLURM_CONF"] = str(folder / "slurm.conf")
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # Leaving this block, or dying, closes stdin and so ends the `read` in _BOOT.
        with subprocess.Popen([*unshare, "bash", "-c", _BOOT], cwd=name, env=env, **pipes) as boot:

            def logs():
                return "\n".join(path.read_text() for path in folder.glob("*.log"))

            assert boot.stdout.readline() == "up\n", logs()
            cluster = Cluster(psutil.Process(boot.pid).children()[0].pid, env)
            _poll(lambda: cluster.run("sinfo", "--noheader", "--format=%D %t") == "2 idle\n", logs)
            yield cluster
