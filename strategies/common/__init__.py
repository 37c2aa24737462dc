"""Parts that several strategies are built from."""
