"""Bundles: a model's packed weights, tokenizer and modules in a folder, and the on-disk cache of them."""
