"""The built-in sampler, which decodes from the trainer's own sharded weights.

- `sampler.py` divides the prompts among the replicas. `batching.py` decides which of the
  `sequences.py` are active, and gives them pages of the cache.
- `bursts.py` turns those into the inputs of several passes, `pipelining.py` runs the passes through
  the stages, `graphs.py` replays them on a GPU, and `sampling.py` draws the next tokens.
- `kv_cache.py` holds the keys and values, and `mixer_states.py` the states of layers without
  attention. `budget.py` says what they cost. The layers reach both through `patterns.py`, which
  calls a kernel of `paged/`.
"""
