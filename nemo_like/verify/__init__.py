"""`task=verify` runs a few steps of a job, and repeats them on rank 0 with plain transformers.

`steps.py` runs the steps, on the engine as `compared.py` wraps it. The wrappers put what the job
computed into the classes of `records.py`, and send it to `checker.py`. The checker repeats the work
with `plain_model.py`, and judges the difference by `limits.py`. The loss comes from the algorithm's
plain formulas or, if it has none, from `whole_batch.py`. `shrunk_config.py` replaces a model that
is too large by a small one. The plain model is loaded by `plain_loading.py`, and `near_ties.py`
makes the bf16 limits allow for a router's rounding.

`startup/` is a shorter check, which every job with transformers' layers makes before step 1.
"""
