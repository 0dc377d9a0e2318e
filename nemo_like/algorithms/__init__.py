"""The algorithms, which read as single-process programs and never see the parallel layout.

`table.py` lists them, `base.py` says what one consists of, and `api.py` gathers the names that a
user's own algorithm imports. docs/add-an-algorithm.md works through an example.
"""
