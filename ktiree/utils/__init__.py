"""Helpers that every layer uses: argument checks, files, progress bars and thread pools."""
