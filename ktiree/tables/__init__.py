"""The tables of CPU targets, packed weight layouts, their codebooks, and activation functions."""
