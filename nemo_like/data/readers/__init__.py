"""From a user's files to rows, which are plain dictionaries with their place in the file.

`files.py` finds a source's files, with `splits.py` for folders and `hub.py` for hub names.
`formats.py` opens each file and hands it to `json_text.py`, `table.py` or `arrow.py`.
`rows.py` defines what they all produce. `header.py`, `lines.py` and `numbers.py` are parts of
those readers, and `hub_worker.py` is the process that downloads for `hub.py`.
"""
