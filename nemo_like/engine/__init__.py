"""The `Model`, `Trainer` and `Sampler` on megatron-core. No other package imports megatron.

`scheduling.py` gives samples their ranks and microbatches, `delivery.py` sends their tokens there,
and `microbatches.py` turns them into tensors. `passes.py` runs those through the pipeline, for
`model.py` (logprobs) and for `trainer.py` (updates). `decoding/` is the built-in sampler.
"""
