"""Sampling on inference servers, which have their own copy of the weights on their own GPUs.

`sampler.py` is the `Sampler`. It asks the servers through `pool.py`, which retries what a failing
server has left undone, and keeps their weights current through `updates.py`.

- `kinds.py` says what a kind of server must provide. `sglang.py` is the only module that knows
  SGLang.
- `channel.py` broadcasts weights to one server, and `probe.py` checks that they have arrived.
- `completions.py` checks what a server has sampled.
- `fleet.py` has a job's servers from its start to its end, and `launch.py` starts its own ones.
"""
