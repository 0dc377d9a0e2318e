"""Hugging Face model folders: finding, reading and writing them. Nothing here runs a model.

A run starts from a `ModelSource` (source.py), which is a local folder, a download (hub.py) or a
random model (tiny.py, shrink/). families.py turns its config into an `Architecture`, against
which the weights (weight_index.py) and the parallel layout (layout.py) are checked. tokenizer.py
loads its tokenizer, fingerprint.py tells it from other models, and teacher.py checks that a second
model can run beside it.

derived.py keeps the models that are made from another: vocabulary.py adds tokens, and
adapter_folder.py and peft_merge.py merge a PEFT adapter into its base.

weight_files.py reads slices of the weights by the model's own names. It finds them through
headers.py (what the files hold), quantisation.py (FP8 and MXFP4), stored_names.py (transformers'
renamings) and placement.py (stacked experts and other layouts).

On the way out, description.py writes everything but the weights into each checkpoint, with a list
of the source's tensors (tensor_list.py). stored_layout.py makes those tensors from the trained
ones, and export.py writes them. adapters.py defines LoRA's tensors, and files.py names the files of
a folder. lora_targets.py finds the layers that get adapters, and peft_names.py their names in PEFT.
merging.py adds trained adapters to the base's tensors, and peft_export.py gives them PEFT's form.
"""
