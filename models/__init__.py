"""One file for each model family. `ktiree.checkpoints.families` imports them, and docs/extending.md explains them."""
