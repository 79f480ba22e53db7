"""Lowers StableHLO and linalg with MLIR's Python bindings. Everything except `client` runs in a subprocess."""
