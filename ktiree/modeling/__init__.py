"""A model's description by layer, and its forward pass as MLIR."""
