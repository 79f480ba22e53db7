"""Whole models: packing and compiling them, the forward pass, and text generation."""
