"""Pure PyTorch, for CPUs and Gaudi. docs/operations.md lists the rules that this code obeys."""
