"""Compiles MLIR templates and C sources to VMFB modules. The compilers are needed only when something is compiled."""
