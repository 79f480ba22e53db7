"""Packed weights, and the quantizers and importers that make them."""
