"""A lease's placement groups: asking for them, which slots are usable, and giving them back."""

from collections import Counter
from collections.abc import Mapping

from raymesh._control.core import members
from raymesh._control.core.events import BlockPlaced
from raymesh._control.core.instructions import CreateBlock, LocateBlock, ReadNodes, RemoveBlock
from raymesh._control.core.state import Block, CoordinatorState, Lease, SlotId
from raymesh._messages import Slot
from raymesh._scaling.demand import PlacementRequest

AS_ONE_SECONDS, APART_SECONDS = 20.0, 10.0
"""`strict_spread` shows its extras to the autoscaler in both ways, in turn."""
_LOCATE_INTERVAL = 1.0
_RETRY_SECONDS = 0.5


def ask_for(state: CoordinatorState, lease: Lease, wanted: Mapping[PlacementRequest, int]) -> None:
    """Make the pending placement groups these."""
    for request, blocks in list(lease.pending.items()):
        for _ in range(len(blocks) - wanted.get(request, 0)):
            release(state, next(reversed(blocks)))
    for request, count in wanted.items():
        blocks = lease.pending.setdefault(request, {})
        while len(blocks) < count:
            block = Block(str(next(state.numbers)), lease, request)
            state.blocks[block.id], blocks[block] = block, None
            state.emit(CreateBlock(block.id, request))


def on_placed(state: CoordinatorState, event: BlockPlaced, *, confirmed: bool = False) -> None:
    if (block := state.blocks.get(event.block)) is None or event.nodes == block.nodes:
        return
    lease = block.lease
    if block.request.signal_only:
        release(state, block)
        lease.as_one_from = state.now + APART_SECONDS
        lease.paused_until = max(lease.paused_until, state.now + _RETRY_SECONDS)
        state.rebalance_by(state.now)
        return state.emit(ReadNodes())
    if not confirmed and any(node not in state.nodes for node in {*event.nodes} - {*block.nodes}):
        # An unknown node would pass for a dead one.
        state.unconfirmed.setdefault(block, (event.placement_group, event.nodes, state.now))
        return state.emit(ReadNodes())
    if block.nodes:
        _count_reserved(state, block, -1)
    else:
        _stop_pending(block)
        lease.fresh[block], lease.progress_at = None, state.now
    block.nodes, block.slots = event.nodes, {}
    for bundle, key in enumerate(event.nodes):
        resources = state.nodes[key].facts.resources if key in state.nodes else {}
        block.slots[block.id, bundle, key] = Slot(
            event.placement_group, block.id, bundle, key, resources
        )
    _count_reserved(state, block, +1)
    state.touch(block)


def confirm_nodes(state: CoordinatorState) -> None:
    for block, (placement_group, nodes, placed_at) in list(state.unconfirmed.items()):
        if state.read_at >= placed_at:
            del state.unconfirmed[block]
            on_placed(state, BlockPlaced(block.id, placement_group, nodes), confirmed=True)


def on_removed(state: CoordinatorState, key: str) -> None:
    if key in state.removing:
        state.removing.remove(key)
        state.reserved_at = state.now
    elif block := state.blocks.get(key):
        members.lose(state, block.members.values(), "its placement group was removed")
        block.lease.paused_until = state.now + _RETRY_SECONDS
        state.rebalance_by(state.now)
        release(state, block)


def check(state: CoordinatorState, block: Block) -> None:
    """Ray tells nobody that it has moved a dead node's bundles, or that a group was removed."""
    if block.id in state.blocks:
        state.emit(LocateBlock(block.id))
        if any(node not in state.nodes for node in block.nodes):
            state.check_by(block, state.now + _LOCATE_INTERVAL)


def review(state: CoordinatorState, block: Block) -> None:
    """Work out which slots can hold a member, and give the block back if it is of no use."""
    lease = block.lease
    occupied = {member.arrival.slot for member in block.members.values()}
    usable, draining = {}, set()
    for key, slot in block.slots.items():
        if (node := state.nodes.get(slot.node_id)) is None:
            state.check_by(block, state.now + _LOCATE_INTERVAL)
        elif node.draining:
            draining.add(slot.node_id)
        elif node.health in ("alive", "idle") or (node.health == "silent" and key in occupied):
            usable[key] = slot
    # A block of several stays while it has members, since they would die with it.
    is_broken = len(usable) < len(block.slots)
    if is_broken and lease.scale.tpu is not None:
        usable = {}
    _set_usable(state, block, usable)
    if not block.members and (is_broken or not block.usable):
        if block in lease.fresh and is_broken:
            lease.paused_until = max(lease.paused_until, state.now + _RETRY_SECONDS)
        return release(state, block)
    leavers = [
        key
        for key, member in (block.members.items() if draining else ())
        if key not in lease.leaving and (member.node.draining or lease.scale.tpu)
    ]
    if leavers:
        lease.leaving |= dict.fromkeys(leavers)
        lease.drained_at, lease.declined = state.now, False
        state.record(lease.group, "move", f"{len(leavers)} must leave a draining node")
        state.directory.evacuate(leavers)
        state.directory_at = state.now


def keep(block: Block) -> None:
    del block.lease.fresh[block]
    block.lease.kept[block] = None
    relist(block)


def relist(block: Block) -> None:
    """Bring the lease's offered and spare slots in line with the block."""
    lease = block.lease
    listed = block.usable if block in lease.kept and block not in lease.revoked else {}
    for key in block.listed:
        if key not in listed:
            del (lease.offered if key in lease.offered else lease.spare)[key]
            lease.relisted = True
    for key, slot in listed.items():
        if key not in block.listed:
            lease.spare[key], lease.relisted = slot, True
    block.listed = listed


def release(state: CoordinatorState, block: Block) -> None:
    lease = block.lease
    del state.blocks[block.id]
    state.unconfirmed.pop(block, None)
    state.emit(RemoveBlock(block.id))
    if not block.nodes:
        return _stop_pending(block)
    state.removing.add(block.id)
    _set_usable(state, block, {})
    _count_reserved(state, block, -1)
    for blocks in (lease.fresh, lease.kept, lease.broken, lease.touched, lease.unadopted):
        blocks.pop(block, None)
    lease.revoked.pop(block, None)
    state.rebalance_by(state.now)


def release_all(state: CoordinatorState, lease: Lease) -> None:
    ask_for(state, lease, {})
    for block in [*lease.fresh, *lease.kept]:
        release(state, block)


def _stop_pending(block: Block) -> None:
    pending = block.lease.pending
    del pending[block.request][block]
    if not pending[block.request]:
        del pending[block.request]


def _set_usable(state: CoordinatorState, block: Block, usable: dict[SlotId, Slot]) -> None:
    lease = block.lease
    if lease.scale.placement == "strict_spread":
        for node in [key[2] for key in block.usable if key not in usable]:
            del lease.slot_on[node]
            for other in state.nodes[node].blocks if node in state.nodes else ():
                if other.lease is lease and other is not block:
                    state.touch(other)
        taken = lease.slot_on
        usable = {key: slot for key, slot in usable.items() if taken.setdefault(key[2], key) == key}
    lease.held += len(usable) - len(block.usable)
    block.usable, block.usable_nodes = usable, [key[2] for key in usable]
    if len(usable) < len(block.slots):
        lease.broken[block] = None
    else:
        lease.broken.pop(block, None)
    relist(block)


def _count_reserved(state: CoordinatorState, block: Block, sign: int) -> None:
    state.reserved_at = state.now
    counts = Counter(block.nodes) if len(block.nodes) > 1 else {block.nodes[0]: 1}
    for key, count in counts.items():
        if (node := state.nodes.get(key)) is None:
            continue
        for name, amount in block.request.bundle:
            node.reserved[name] += sign * count * amount
            state.unreserved[name] -= sign * count * amount
        if sign > 0:
            node.blocks[block] = None
        else:
            del node.blocks[block]
        if not node.blocks or node.unused_since is not None:
            state.check_by(node, state.now)
