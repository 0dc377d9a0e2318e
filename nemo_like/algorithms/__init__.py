"""The algorithms, which read as single-process programs and never see the parallel layout.

`table.py` lists them, `base.py` says what one consists of, and `api.py` gathers the names that a
user's own algorithm imports. docs/add-an-algorithm.md works through an example.

`sft.py`, `dpo.py`, `distill.py` and `grpo/` are the built-in ones. `rollout_algorithm.py` is the
base of those that learn from rewards, and `reference.py` holds the starting model's logprobs for
those that learn from pairs. `plain.py` says how an algorithm gives `task=verify` a second version
of its formulas, as `sft_plain.py` does.
"""
