"""How a call reaches a server and its answer comes back."""
