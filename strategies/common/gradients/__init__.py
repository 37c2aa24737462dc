"""Makes each replica's gradients the global ones. Start with sync.py, and then all_reduce.py."""
