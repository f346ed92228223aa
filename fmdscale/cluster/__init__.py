"""Where work runs: the embedded scheduler, a cluster, GPUs, and bounded submission."""
