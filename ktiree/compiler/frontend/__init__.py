"""Reads StableHLO and linalg with MLIR's Python bindings. All but `client` runs in a process of its own."""
