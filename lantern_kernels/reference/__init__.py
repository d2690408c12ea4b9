"""Pure PyTorch, for CPUs and Gaudi. docs/graphs.md lists the rules that this code obeys."""
