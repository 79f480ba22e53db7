"""Devices, buffers, modules and threads for calling compiled functions."""
