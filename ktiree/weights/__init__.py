"""Packed weights, and the quantizers that make them."""
