"""Reading checkpoints, which are untrusted, and the bundles that they are packed into."""
