"""`task=verify` runs a few steps of a job, and repeats them on rank 0 with plain transformers.

`steps.py` runs the steps, on the engine as `compared.py` wraps it. The wrappers send what the job
computed, as `records.py`, to `checker.py`. That repeats it with `plain_model.py` and judges it by
`limits.py`. The loss comes from the algorithm's plain formulas or, if it has none, from
`whole_batch.py`. `shrunk_config.py` stands a small model in for one that is too large.
"""
