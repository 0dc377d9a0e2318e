"""From one row to its tokens and its loss mask.

`row_encoder.py` is the entry point, and takes a row through two stages:

1. `row_shapes.py` reduces the row to one of the three forms in `examples.py`. It reads the row
   through `columns.py`, and the many dialects of chats through `messages.py`, `tools.py`,
   `rendered_tools.py` and `preferences.py`.
2. `example_encoder.py` tokenises that example. For a chat, `chat_encoder.py` joins the turns that
   `turns.py` finds in the rendering of `template.py`, and `missing_text.py` checks the result.
   `tokens.py` turns text into ids, and `reasoning.py` handles the tags around reasoning.

`pairs.py` takes both sides of a preference pair through those stages.
`template_defaults.py` builds the run's settings into the template that is exported.

The code is told whether rows become samples or pairs, which are trained as they are, or prompts,
which an algorithm completes by sampling. It never knows the algorithm.
"""
