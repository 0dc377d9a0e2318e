"""From the user's data files to tokenised samples or prompts, which every rank memory-maps.

Data flows one way, and each part imports only from those before it:

1. `readers/` finds the files and reads their rows. It knows nothing of tokens.
2. `chat/` turns one row into tokens and a loss mask. It knows nothing of the disk.
3. `store/` runs the first two over a whole source, keeps the result, and mixes and orders it.
4. `corpus.py` is the entry point. It builds a run's training and validation sets.

`cache.py` lies below them all, and `bundled/` holds the recipes' rows and their calculator.
"""
