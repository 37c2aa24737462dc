"""Numbers by which the ranks know the same model, loader or group, also after the ranks have changed."""

import itertools


def numbers_in(term: int) -> "itertools.count[int]":
    """Ranks number things in the order made. A joiner has made fewer, so each term has numbers of its own."""
    return itertools.count(term * 1_000_000_000)
