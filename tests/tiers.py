"""Which tests the quick tier leaves to `--all`: those marked `slow`, and most of each grid of parameters."""

import zlib
from collections import defaultdict

SEEDS = 3  # of a parameter named `seed`, the quick tier takes this many


def values_of(item):
    """What a case contributes to its grid. Objects count by identity, since a repr may hide what differs."""
    values = set()
    for name, value in item.callspec.params.items():
        if name == "seed" and isinstance(value, int):
            value %= SEEDS
        values.add((name, repr(value) if isinstance(value, str | int | float) else id(value)))
    return values


def covering(cases, capped):
    """A few cases that between them have every value of every parameter, the same ones in every run.

    If `capped`, the mark `sampled(count)` stops at that many.
    """
    shuffled = sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))
    values = {item: values_of(item) for item in shuffled}
    missing, chosen = set().union(*values.values()), set()
    sampled = capped and cases[0].get_closest_marker("sampled")
    while missing and not (sampled and len(chosen) == sampled.args[0]):
        best = max(shuffled, key=lambda item: len(values[item] & missing))
        chosen.add(best)
        missing -= values[best]
    return chosen


def rest_of_grids(items, capped=True):
    """Cases with other marks form a grid of their own, so that one which is skipped stands in for no other."""
    grids = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            marks = frozenset(mark.name for mark in item.iter_markers())
            grids[item.parent, item.originalname, marks].append(item)
    return [item for cases in grids.values() for item in set(cases) - covering(cases, capped)]


def asked_for(config):
    """Says of a test whether the command line names it, or a group of tests within a file that it belongs to."""
    named = []
    for argument in config.args:
        path, _, name = argument.partition("::")
        if name:
            named.append(((config.invocation_params.dir / path).resolve(), name))
    failed = config.cache.get("cache/lastfailed", {}) if config.getoption("lf", False) else {}

    def asked(item):
        own = item.nodeid.partition("::")[2]
        return item.nodeid in failed or any(
            item.path.resolve() == path and (own == name or own.startswith((f"{name}[", f"{name}::")))
            for path, name in named
        )

    return asked
