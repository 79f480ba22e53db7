"""Safetensors checkpoints, with the JSON files beside them."""
