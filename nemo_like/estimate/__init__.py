"""Estimates of a job's memory and time, and the automatic settings that follow from them.

- resolve.py fills in every automatic value of a config, from the plain values in facts.py. It takes
  the microbatch size from sizing.py, which tries the worst case (worst_case.py) on memory.py.
  That adds up each rank's parameters.py and activations.py.
- planner_setup.py makes the planner for a resolved config.
- forecast.py is task=plan. It simulates the run's first steps (steps.py, updates.py), ranks other
  layouts (layouts.py) and splits between training and servers (splits.py), and shows the results
  (tables.py, time_tables.py, overrides.py, assumptions.py, picture.py).
- step_time.py gives the seconds of a step on the GPU of gpu.py. It adds training_time.py and
  generation_time.py (with decoders.py), which count FLOPs, bytes (layer_work.py), exchanges
  (communication.py) and repeated_work.py.

Nothing here needs weights, GPUs or megatron.
"""
