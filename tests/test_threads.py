"""A forked rank's threads can use torch, however many of them begin at once."""

import os
import subprocess
import sys

# A new thread's first use of torch rebuilds a forked pool, which is not safe beside other threads.
COUNT_THREADS_THAT_A_NEW_ONE_STARTS = """
import os, threading, psutil, torch
from nemo_like.runtime.hardware import claim_share

torch.set_num_threads(torch.get_num_threads() + 3)
if not os.fork():
    claim_share("cpu", 0, 1)
    before = psutil.Process().num_threads()

    def use_torch():
        torch.get_num_threads()
        print(psutil.Process().num_threads() - before - 1, flush=True)

    thread = threading.Thread(target=use_torch)
    thread.start()
    thread.join()
    os._exit(0)
os.wait()
"""


def test_a_rank_has_rebuilt_torchs_pool_before_its_other_threads_start():
    command = [sys.executable, "-c", COUNT_THREADS_THAT_A_NEW_ONE_STARTS]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.check_output(command, env=environment, text=True) == "0\n"
