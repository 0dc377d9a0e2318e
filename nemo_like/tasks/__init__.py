"""One module for each value of `task`, and the set-up that they share."""
