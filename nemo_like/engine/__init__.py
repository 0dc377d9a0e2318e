"""The `Model`, `Trainer` and `Sampler` on megatron-core. No other package imports megatron.

`scheduling.py` gives samples their ranks and microbatches, `delivery.py` sends their tokens there,
and `microbatches.py` turns them into tensors. `passes.py` runs those through the pipeline, for
`model.py` (logprobs) and for `trainer.py` (updates). `decoding/` is the built-in sampler, and
`teacher.py` runs a teacher ahead of the policy.

- `layers/` is the network itself, and `state/` holds its weights, optimizer and checkpoints.
- `packing.py` lays out a microbatch's buffer, `broadcast.py` shares it within a TP group, and
  `exchange.py` passes activations between stages. `interruption.py` lets ranks stop together.
- `topology.py` has the process groups, and `transfer.py` copies between host and device.
- `compat.py` and `cpu/` adapt megatron from outside its files.
"""
