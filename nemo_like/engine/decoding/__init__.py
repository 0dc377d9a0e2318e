"""The built-in sampler, which decodes from the trainer's own sharded weights.

`sampler.py` divides the prompts among the replicas. `batching.py` decides which tokens each forward
pass takes, `pipelining.py` runs those passes through the stages, `kv_cache.py` holds their keys and
values, and `sampling.py` draws the next tokens.
"""
