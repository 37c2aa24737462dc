"""One module or package for each strategy. Start with base.py."""
