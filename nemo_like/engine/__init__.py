"""The policy on megatron-core. No other package imports megatron."""
