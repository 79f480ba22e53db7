"""Times ktiree, kt-kernel, transformers and the limits of the machine in one interleaved run."""
