"""The sender's half of the protocol, for a group in which some ranks cannot map each other's memory.

The receiver's half is unchanged. docs/architecture.md has the steps.
"""

import itertools

from userbuffers import plan
from userbuffers.peer.arena import PAGE, Heap, is_far
from userbuffers.peer.layout import ONE_PART, Engine, Lane, Lease, Push, Transfer


def outbox_bytes(heap: Heap) -> int:
    return max(1, heap.nbytes // 64 // PAGE) * PAGE


class Puts:
    """A network reads only symmetric memory, so messages pass through an outbox there, a piece at a time.

    Everything goes by the engine's link, whose order is what lets each piece reuse the outbox.
    """

    def __init__(self, engine: Engine, heap: Heap, outbox: int) -> None:
        self._engine, self._heap, self._outbox, self._piece = engine, heap, outbox, outbox_bytes(heap)

    def by_kernel(self, how: Push) -> bool:
        return False

    def push(
        self, lease: Lease, transfers: list[Transfer], how: Push, after: object, parts: int, part_stride: int
    ) -> object:
        assert parts == 1
        engine, how = self._engine, how._replace(beside=True)
        # A graph could queue a later link of this chain behind a wait for the peer's. So it gets no branch.
        in_line = engine.may_reorder()
        messages: dict[int, list[Transfer]] = {}  # each is cleared once, or a late credit could pass half of one
        for transfer in transfers:
            messages.setdefault(transfer[4], []).append(transfer)
        with engine.on_link(None if in_line else after):
            for message in messages.values():
                if is_far(message[0][1]):
                    self._announce(lease, message[0])
                    for transfer in message:
                        self._put(lease, transfer, how)
                else:
                    engine.push(lease, message, how, None, 1, 0)
            done = engine.mark()
        if in_line:
            engine.join(done)
        return done

    def for_gemm(self, transfers: list[Transfer], how: Push, parts: int, part_stride: int) -> None:
        return None

    def _announce(self, lease: Lease, first: Transfer) -> None:
        """A graph freezes a signal's value. So the stamp goes ahead, one part short, and the signal adds that part."""
        _, _, _, sender, peer, _, control, awaited = first
        arrived = control + lease.lane - lease.health + Lane.arrived.offset + 8 * sender
        self._engine.announce(lease, peer, awaited)
        plan.call(self._heap.put, arrived, lease.lane + Lane.stamp.offset, 8)

    def _put(self, lease: Lease, transfer: Transfer, how: Push) -> None:
        source, target, nbytes, sender, peer, flag, _, _ = transfer
        for start in range(0, nbytes, self._piece):
            length = min(self._piece, nbytes - start)
            to_outbox = (source + start, self._outbox, length, sender, peer, 0, lease.health, 0)
            self._engine.push(lease, [to_outbox], how, None, 1, 0)
            if flag and start + length == nbytes:
                plan.call(self._heap.put_with_signal, target + start, self._outbox, length, flag, ONE_PART)
            else:
                plan.call(self._heap.put, target + start, self._outbox, length)
        if flag and not nbytes:
            plan.call(self._heap.signal, flag, ONE_PART)
            plan.call(self._heap.quiet)  # or it could land after the next announcement

    def release(self, lease: Lease, credits: list[int]) -> None:
        self._engine.release(lease, list(itertools.filterfalse(is_far, credits)))
        for credit in filter(is_far, credits):
            plan.call(self._heap.signal, credit, 1)  # the epoch, too, rises by 1

    def drain(self) -> None:
        self._engine.drain()
        self._heap.quiet()
        self._engine.drain()
