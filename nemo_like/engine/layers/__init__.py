"""The model: two kinds of pipeline stage, and the operators that both are built from.

`stage.py` is the part of the model that a rank holds. `megatron_stage.py` makes one from megatron's
GPTModel, whose layers `transformer_layer.py` puts together, and `transformers_stage/` makes one
from transformers' own layers. `megatron_config.py` describes the layout to megatron.

The operators are `norm.py`, `attention/`, `linear.py` (with LoRA), `swiglu.py`, and `router.py` and
`experts.py` with the loss in `balancing.py`. `embedding.py` and `lm_head.py` are the model's two
ends. Under LoRA, `token_rows.py` trains a few of their rows, and `adapters.py` adapts them whole.
`divergence.py` compares the head with a teacher's. `mixing.py` gives whole samples to the layers
that mix tokens without attention.

Two conventions run through these files:

- A large weight gets no `grad`. Its operator adds the gradient straight to `weight.main_grad`,
  megatron's fp32 buffer, which saves a copy of the weight's size.
- An operator that matters for speed is a `FastKernel` (`fast_kernel.py`): a plain form that runs
  anywhere, and a fast one that `kernel_check.py` switches on at start-up. `matmul.py` has those for
  matrix products.

The memory estimate imports constants from here, so this file imports nothing.
"""
