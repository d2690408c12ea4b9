"""One file an operation: its signature, its checks and its registration."""
