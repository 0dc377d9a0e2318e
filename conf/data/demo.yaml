train: ${bundled:demo_train.jsonl}
validation: ${bundled:demo_validation.jsonl}
