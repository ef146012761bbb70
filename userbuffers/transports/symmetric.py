"""The `nvshmem` transport: peer memory that lies in the arena, and reaches other hosts."""

from userbuffers.channel import HostChannel
from userbuffers.peer.arena import Arena
from userbuffers.peer.layout import Engine, Region
from userbuffers.transports.peer_memory import Peers, PeerTransport
from userbuffers.transports.trial import try_out_peers


def symmetric_transport(arena: Arena, engine: Engine, channel: HostChannel) -> PeerTransport:
    """Collective. Peers that are mapped are written to directly, and the others by puts."""
    heap, gather, host = arena.heap, channel.all_gather, channel.hosts[channel.rank]
    pes = [int.from_bytes(pe, "big") for pe in gather(heap.pe.to_bytes(4, "big"))]
    mappings = [heap.mapping(pe) if theirs == host else 0 for pe, theirs in zip(pes, channel.hosts)]
    # Puts carry a message in one part, so all ranks must know whether any needs them.
    all_mapped = all(each[0] for each in gather(bytes([all(mappings)])))

    def allocate(nbytes: int) -> Region:
        return arena.share(nbytes, pes, mappings, gather)

    peers = Peers(
        channel.rank, channel.names, allocate, gather, heap=None if all_mapped else heap, timeout=channel.timeout
    )
    transport = PeerTransport("nvshmem", engine, peers)
    try_out_peers(transport, engine.device, gather)
    return transport
