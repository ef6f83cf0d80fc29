"""A lease's placement groups: asking for them, which slots are usable, and giving them back."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest

from raymesh._control.core import members
from raymesh._control.core.events import BlockPlaced
from raymesh._control.core.instructions import CreateBlock, LocateBlock, ReadNodes, RemoveBlock
from raymesh._control.core.records import Block, Lease, NodeRecord, SlotId
from raymesh._control.core.state import CoordinatorState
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
            state.emit(CreateBlock(block.id, request, lease.driver.id))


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
    pairs = enumerate(zip_longest(block.nodes, event.nodes))
    moved = [(bundle, before, node) for bundle, (before, node) in pairs if before != node]
    if not confirmed and any(node not in state.nodes for *_, node in moved):
        # An unknown node would pass for a dead one.
        state.unconfirmed.setdefault(block, (event.placement_group, event.nodes, state.now))
        return state.emit(ReadNodes())
    if not block.nodes:
        _stop_pending(block)
        lease.fresh[block], lease.progress_at = None, state.now
        state.last_answer = int(block.id), state.now
    for bundle, before, node in moved:
        if before is not None:
            _remove_slot(state, block, (block.id, bundle, before))
            if node in state.nodes:
                _claim_from_foreign(state, block)
        resources = state.nodes[node].facts.resources if node in state.nodes else {}
        _add_slot(state, block, Slot(event.placement_group, block.id, bundle, node, resources))
    block.nodes = event.nodes


def confirm_nodes(state: CoordinatorState) -> None:
    for block, (placement_group, nodes, placed_at) in list(state.unconfirmed.items()):
        if state.read_at >= placed_at:
            del state.unconfirmed[block]
            on_placed(state, BlockPlaced(block.id, placement_group, nodes), confirmed=True)


def is_queued_behind(lease: Lease, number: int) -> bool:
    """Whether it has requests pending, and made all of them after that block's."""
    oldest = [int(next(iter(blocks)).id) for blocks in lease.pending.values() if blocks]
    return number < min(oldest, default=0)


def on_removed(state: CoordinatorState, key: str) -> None:
    state.last_answer = int(key), state.now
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
        if any(node not in state.nodes for *_, node in block.unusable):
            state.check_by(block, state.now + _LOCATE_INTERVAL)


def review(state: CoordinatorState, block: Block, slots: Iterable[SlotId]) -> None:
    """Work out whether these slots can hold a member, and give a useless block back."""
    lease, is_slice = block.lease, block.lease.scale.tpu is not None
    slots = [*block.slots] if is_slice else [key for key in slots if key in block.slots]
    can_hold = {key: _can_hold(state, block, key) for key in slots}
    for key in slots:
        _set_usable(state, block, key, all(can_hold.values()) if is_slice else can_hold[key])
    # A block of several stays while it has members, since they would die with it.
    if block.unusable and not block.members:
        if block in lease.fresh and (is_slice or not all(can_hold.values())):
            lease.paused_until = max(lease.paused_until, state.now + _RETRY_SECONDS)
        return release(state, block)
    nodes = [state.nodes.get(key) for key in dict.fromkeys(key[2] for key in slots)]
    draining = [key for node in nodes if node and node.draining for key in node.members]
    going = [*block.members] if is_slice and any(n and n.draining for n in nodes) else draining
    if leavers := [key for key in going if key in block.members and key not in lease.leaving]:
        lease.leaving |= dict.fromkeys(leavers)
        lease.drained_at, lease.declined = state.now, False
        state.record(lease.group, "move", f"{len(leavers)} must leave a draining node")
        state.directory.evacuate(leavers)
        state.directory_at = state.now


def keep(block: Block) -> None:
    del block.lease.fresh[block]
    block.lease.kept[block] = None
    set_listed(block, True)


def set_listed(block: Block, is_listed: bool) -> None:
    block.is_listed = is_listed
    for key in block.usable:
        _list(block, key, is_listed)


def release(state: CoordinatorState, block: Block) -> None:
    lease = block.lease
    del state.blocks[block.id]
    state.unconfirmed.pop(block, None)
    state.emit(RemoveBlock(block.id))
    if not block.nodes:
        return _stop_pending(block)
    state.removing.add(block.id)
    for key in list(block.slots):
        _remove_slot(state, block, key)
    for blocks in (lease.fresh, lease.kept, lease.revoked, lease.touched, lease.unadopted):
        blocks.pop(block, None)
    state.rebalance_by(state.now)


def release_all(state: CoordinatorState, lease: Lease) -> None:
    ask_for(state, lease, {})
    for block in [*lease.fresh, *lease.kept]:
        release(state, block)


def release_found(state: CoordinatorState) -> None:
    """Of an earlier life's blocks, those that no driver is left to claim."""
    found = state.learning.found or {}
    for key in [key for key, each in found.items() if each.driver not in state.learning.absent]:
        del found[key]
        state.removing.add(key)
        state.emit(RemoveBlock(key))


def _stop_pending(block: Block) -> None:
    pending = block.lease.pending
    del pending[block.request][block]
    if not pending[block.request]:
        del pending[block.request]


def _add_slot(state: CoordinatorState, block: Block, slot: Slot) -> None:
    key = slot.id
    block.slots[key], block.unusable[key], block.lease.broken[block] = slot, None, None
    state.touch(block, {key: None})
    if node := state.nodes.get(slot.node_id):
        node.blocks.setdefault(block, {})[key] = None
        _count_reserved(state, node, block, +1)


def _remove_slot(state: CoordinatorState, block: Block, key: SlotId) -> None:
    _set_usable(state, block, key, False)
    del block.slots[key], block.unusable[key]
    if not block.unusable:
        del block.lease.broken[block]
    if node := state.nodes.get(key[2]):
        del node.blocks[block][key]
        if not node.blocks[block]:
            del node.blocks[block]
        _count_reserved(state, node, block, -1)


def _claim_from_foreign(state: CoordinatorState, block: Block) -> None:
    """Until it was located, a bundle that Ray had moved passed for somebody else's."""
    for name, amount in block.request.bundle:
        if (left := state.foreign.pop(name, 0) - amount) > 0:
            state.foreign[name] = left


def _count_reserved(state: CoordinatorState, node: NodeRecord, block: Block, sign: int) -> None:
    state.reserved_at = state.now
    for name, amount in block.request.bundle:
        node.reserved[name] += sign * amount
        node.most_reserved[name] = max(node.most_reserved.get(name, 0), node.reserved[name])
        state.unreserved[name] -= sign * amount
    if not node.blocks or node.unused_since is not None:
        state.check_by(node, state.now)


def _can_hold(state: CoordinatorState, block: Block, key: SlotId) -> bool:
    if (node := state.nodes.get(key[2])) is None:
        state.check_by(block, state.now + _LOCATE_INTERVAL)
        return False
    if node.draining or node.health == "lost":
        return False
    return node.health != "silent" or any(m.arrival.slot == key for m in node.members.values())


def _set_usable(state: CoordinatorState, block: Block, key: SlotId, is_usable: bool) -> None:
    lease, node = block.lease, key[2]
    if is_usable == (key in block.usable):
        return
    if lease.scale.placement == "strict_spread":
        if is_usable and lease.slot_on.setdefault(node, key) != key:
            return
        if not is_usable:
            del lease.slot_on[node]
            for other, slots in state.nodes[node].blocks.items() if node in state.nodes else ():
                if other.lease is lease and other is not block:
                    state.touch(other, slots)
    if is_usable:
        block.usable[key] = node
        del block.unusable[key]
        if not block.unusable:
            del lease.broken[block]
    else:
        del block.usable[key]
        block.unusable[key] = lease.broken[block] = None
    lease.held += 1 if is_usable else -1
    if block.is_listed:
        _list(block, key, is_usable)


def _list(block: Block, key: SlotId, is_listed: bool) -> None:
    lease = block.lease
    lease.relisted = True
    if is_listed:
        lease.spare[key] = block.slots[key]
    else:
        del (lease.offered if key in lease.offered else lease.spare)[key]
