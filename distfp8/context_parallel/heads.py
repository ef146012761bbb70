"""Which heads each rank takes in an all-to-all, and in which stages."""

import functools
import itertools
from typing import NamedTuple

NONE = range(0)


class Stage(NamedTuple):
    """Heads that one call of the primitive can take: each of the key heads serves equally many of the queries'."""

    queries: range = NONE
    keys: range = NONE
    fetched: range = NONE  # the keys, unless the stage before has them already
    finished: range = NONE  # the keys, unless the next stage needs them too


def _cut(span: range, parts: int) -> list[range]:
    ends = (span.start - (-len(span) * part // parts) for part in range(parts + 1))
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def _query_blocks(own: range, group: int, parts: int, share_keys: bool) -> list[range]:
    """The rest of a group, whole groups in up to `parts` pieces, and the start of a group."""
    whole = range(-(-own.start // group), own.stop // group)
    if own.start // group == (own.stop - 1) // group:
        blocks = _cut(own, parts if share_keys else 1)
    else:
        middle = [range(piece.start * group, piece.stop * group) for piece in _cut(whole, parts)]
        blocks = [range(own.start, whole.start * group), *middle, range(whole.stop * group, own.stop)]
    return [block for block in blocks if block and own]


@functools.lru_cache(32)
def stages(heads: int, kv_heads: int, size: int, parts: int, share_keys: bool) -> list[tuple[Stage, ...]]:
    """Each stage's heads on each rank. Query heads are dealt out evenly, and a key head goes to all who need it.

    With `share_keys`, one key head may be used in several stages.
    """
    group, columns = heads // kv_heads, []
    for own in _cut(range(heads), size):
        blocks = _query_blocks(own, group, parts, share_keys)
        keys = [NONE, *(range(block.start // group, -(-block.stop // group)) for block in blocks), NONE]
        columns.append(
            [
                Stage(block, now, NONE if now == before else now, NONE if now == after else now)
                for block, before, now, after in zip(blocks, keys, keys[1:], keys[2:])
            ]
        )
    return list(itertools.zip_longest(*columns, fillvalue=Stage()))
