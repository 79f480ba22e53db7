"""From templates and C sources to VMFB modules. Only compiling needs the compilers to be installed."""
