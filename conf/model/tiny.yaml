# A random 8-layer Llama with a byte tokenizer. It needs no download.
name: tiny
