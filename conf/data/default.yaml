# The demo rows. They are the default only while the model is one of the presets in model/.
train: ${bundled:demo_train.jsonl}
