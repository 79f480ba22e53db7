"""Decodes images, resizes them as each family does, and spells their places in a prompt."""
