"""Two hosts, as network namespaces, whose names point to loopback as on Debian and Ubuntu."""

import sys

from tests import reference
from tests.cluster.programs import require, run
from tests.harness import ROOT, read_jsonl

# Runs in a network namespace of its own. Each host has another, and its own name and hosts file.
_TWO_HOSTS = """
set -e
mount -t tmpfs tmpfs /run
for n in 0 1; do ip netns add host$n; done
ip link add link0 netns host0 type veth peer name link1 netns host1
printf '127.0.0.1 localhost\\n127.0.1.1 host0\\n' > hosts0
printf '127.0.0.1 localhost\\n127.0.1.1 host1\\n10.9.0.1 host0\\n' > hosts1
for n in 0 1; do
    ip -n host$n address add 10.9.0.$((n + 1))/24 dev link$n
    ip -n host$n link set link$n up
    ip -n host$n link set lo up
done
for n in 0 1; do
    RANK=$n WORLD_SIZE=2 MASTER_ADDR=host0 MASTER_PORT=29500 ip netns exec host$n unshare --uts \\
        sh -c 'hostname host$RANK && mount --bind hosts$RANK /etc/hosts && exec "$@"' - "$@" &
    ranks+=($!)
done
# Not `wait -n`, which fails if both ranks have ended before its second call.
for rank in "${ranks[@]}"; do wait "$rank"; done
"""


def test_ranks_connect_although_their_host_names_are_loopback(base, model_dir, rows, tmp_path):
    require("ip", "unshare")
    isolated = "unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"
    job = sys.executable, ROOT / "train.py", *base, "device=cpu", "trainer.timeout_s=60"
    run(*isolated, "bash", "-c", _TWO_HOSTS, "-", *job, cwd=tmp_path)
    history = reference.train(reference.load(model_dir), reference.in_batches(rows, 6), lr=1e-3)
    reference.assert_same_history(read_jsonl(tmp_path / "run/metrics.jsonl"), history)
