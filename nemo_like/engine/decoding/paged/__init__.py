"""Attention of one new token for each completion, over keys and values that lie in pages.

`pages.py` says how they lie. `portable.py` and `triton_kernel.py` are the two kernels, and
`kernel_choice.py` picks one for each kind of layer. Both also write the new keys and values.
"""
