"""Decides from sample lengths which DP rank runs which microbatch, and in what order.

A plan changes the time of a step and never its result. It is a pure function of its arguments, so
every rank computes the same one without talking to the others. Start reading at `planner.py`.

- What a plan would cost: `cost.py` prices a sample, `packing.py` says what fits in a microbatch,
  `pipeline.py` simulates 1F1B, and `workload.py` puts the three together for one step.
- Making a plan: `partitions.py` has the two simple rules. `balanced.py` builds candidates with
  `shaping.py` (or `lockstep.py`, under expert parallelism), and `search.py` improves the best one.
- Before a plan: `lookahead.py` moves long samples between steps, and `prefixes.py` and `bundles.py`
  join samples that begin alike into one item.
- `helper_process.py` plans the next step during this one. `decoding.py` sizes the KV cache.

The helper process has no site-packages. So `planner.py`, all that it imports, this file and
`nemo_like/__init__.py` may import only the standard library when they load.
"""
