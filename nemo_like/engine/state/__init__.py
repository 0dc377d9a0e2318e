"""What training changes: the weights, their gradients and the optimizer's state.

- `weight_mapping.py` says where each of this rank's parameters lies in Hugging Face's tensors. The
  other files use it, so that nothing stored depends on the layout. `megatron_mapping.py` and
  `transformers_mapping.py` work it out for the two kinds of stage, and `adapter_mapping.py` for
  what LoRA trains in the tables and the experts of both.
- `initial_weights.py` gives a new stage its adapters, and fills its weights from the model's files.
- `data_parallel.py` sums gradients over replicas, and `optimizer.py` updates this rank's shard.
- `checkpoint.py` saves and loads the optimizer's state. It writes from a `snapshot.py`, so that
  training can go on, and reads through `checkpoint_reader.py`, which runs no pickled code.
"""
