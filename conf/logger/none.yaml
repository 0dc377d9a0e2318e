# metrics.jsonl only.
mode: disabled
