"""Counts of what this process has compiled and found."""

COUNTERS = {"compiles": 0, "cache_hits": 0, "tuned_hits": 0, "tuned_misses": 0}


def stats() -> dict[str, int]:
    """Counters for this process.

    Returns
    -------
    dict
        `compiles` counts programs compiled, and `cache_hits` those loaded from the disk cache instead. `tuned_hits` and
        `tuned_misses` count look-ups of tuning records.

    Examples
    --------
    >>> list(sa.stats())
    ['compiles', 'cache_hits', 'tuned_hits', 'tuned_misses']
    """
    return dict(COUNTERS)
