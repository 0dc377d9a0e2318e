"""From sample lengths to who runs which microbatch when. Pure and deterministic."""
