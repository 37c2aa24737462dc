"""Ways to move the tensors of a call that every member has joined."""
