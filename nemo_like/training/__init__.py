"""From a config to a trained or an evaluated model. Here the algorithm and the engine meet.

- Before the ranks start, run_settings.py takes over what a saved run has decided, and job.py opens
  the model and the data (inputs.py) and resolves the config. ranks.py then starts the ranks.
- run.py begins or resumes a run (resume.py, format_1_data.py), and loop.py trains it: step.py,
  schedule.py, best.py, saver.py and reference_pass.py are the loop's parts. config_file.py writes
  the run's config.yaml.
- preview.py shows the rows as they will be trained, for task=preview.
- export.py turns a checkpoint into a model, in a folder that export_folder.py has checked.
  model_card.py adds its README.md.
- evaluated_model.py finds what task=eval should score, and evaluation.py scores it. trusted_code.py
  keeps a checkpoint from choosing the code that this runs, and saved_paths.py finds the files that
  a checkpoint's settings name.
"""
