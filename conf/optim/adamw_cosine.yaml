schedule: cosine
warmup_steps: 10
weight_decay: 0.01
