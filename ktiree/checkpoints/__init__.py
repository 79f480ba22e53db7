"""Finding and reading checkpoints, which are untrusted."""
