"""From rows to tokens, and to the mask of those that are trained."""
