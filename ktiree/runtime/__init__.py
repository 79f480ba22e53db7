"""Devices, buffers, modules and threads: what it takes to call a compiled function."""
