"""Devices, buffers, modules and block tables: what it takes to call a compiled function."""
