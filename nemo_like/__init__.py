"""SFT and GRPO on megatron-core. The public interface is the command line and its config."""
