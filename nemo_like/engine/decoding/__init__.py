"""The built-in sampler, which decodes from the trainer's own sharded weights."""
