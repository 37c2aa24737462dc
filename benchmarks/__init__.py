"""Run with scripts/bench."""
