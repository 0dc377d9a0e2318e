"""Hugging Face model folders: finding, describing and writing them."""
