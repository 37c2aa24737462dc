"""Tables that grow: rows keyed by raw ids, which updates admit and evict."""
