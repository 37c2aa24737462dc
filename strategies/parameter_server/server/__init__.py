"""What a parameter server runs."""
