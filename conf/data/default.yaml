train: ${bundled:demo_train.jsonl}
