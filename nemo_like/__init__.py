"""SFT and GRPO on megatron-core. The command line, its config and `rewards` are public."""

from nemo_like import rewards

__all__ = ["rewards"]
