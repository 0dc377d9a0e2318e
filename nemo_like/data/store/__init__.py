"""Tokenised rows on disk, and the order in which a run takes them.

`tokenise.py` runs one source through the readers and the chat code, in the processes of
`workers.py`, and keeps an account in `report.py`. `dataset.py` is the format on disk.
`mixture.py` joins sources and holds out validation rows, and `order.py` makes the batches.
"""
