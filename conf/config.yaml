# Defaults and types are in nemo_like/config/; docs/keys.md explains every key.
# `python train.py --cfg job KEY=VALUE ...` prints the composed config.
defaults:
  - schema
  - algorithm: sft
  - model: smollm2_135m
  - parallel: single
  - packing: packed
  - partition: balanced
  - rollout: native
  - data: default
  - optim: adamw
  - logger: wandb
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The run directory is ours to manage, so Hydra writes nothing and stays where it was started.
hydra:
  output_subdir: null
  run:
    dir: .  # Any other folder is the default of run_dir.
  sweep:
    dir: ${expanduser:${either:${run_dir},${new_sweep_dir:'${now:%Y-%m-%d_%H-%M-%S}'}}}
    subdir: .  # A job's folder is named after its settings, which Hydra cannot do.
  job:
    name: nemo-like
    chdir: false
  help:
    app_name: nemo-like
