"""What a job needs from the machine, whatever it trains: processes, devices, files and loggers.

- Ranks: world.py finds those that torchrun or srun has started, launch.py starts local ones, and
  rank.py connects each to the others (network.py) on its device (devices.py, hardware.py).
- Ending: signals.py takes requests to stop, and watchdog.py ends a job that makes no progress.
- The run directory: run_dir.py locks it, checkpoints.py and run_state.py keep what a resume needs,
  and durable.py writes files whole or not at all. background.py lets a save run beside training.
- Reporting: report.py sends each step to metrics_file.py, wandb_run.py, progress.py and
  other_loggers.py (tensorboard_run.py, mlflow_run.py). console.py prints messages, and profiling.py
  traces a step.
- train.log: train_log.py leads all output through log_copier.py, after a heading from versions.py.
  redaction.py finds the secrets that no record of a run may hold.
"""
