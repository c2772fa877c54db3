"""Checks that all ranks make the same call. Where they do not, NCCL hangs or gives garbage."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from placement._core.like_nccl import tensors_in
from placement._simulator import deadlocks, native

# Starts an all-gather of CPU tensors, given as (output, input), and returns gloo's Work.
Gather = Callable[[Tensor, Tensor], Any]
_LONGEST_TEXT = 1024
_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "allgather_base": "all_gather_into_tensor",
    "reduce_scatter_base": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
}


def public_name(operator: str) -> str:
    """Return the name in `torch.distributed` that leads to one of c10d's operators."""
    return _NAMES.get(operator.strip("_"), operator.strip("_"))


class _Call(NamedTuple):
    """One rank's description of a collective call."""

    shared: str  # what must be the same on every rank
    own: str = ""  # what may differ between ranks
    balance: int = 0  # must sum to 0 over the ranks, so that all that is sent is received


def require_agreement(name: str, group: Any, given: dict[str, Any], gather: Gather) -> None:
    """Raise on every rank unless all ranks call the collective `name` with matching arguments.

    `given` holds the call's arguments by name. This blocks until the other ranks arrive.
    """
    call = _describe_call(public_name(name), group, given)
    text = f"{call.shared}{call.own}, at {native.call('current_line')}"
    digest = torch.tensor([zlib.crc32(call.shared.encode()), call.balance], device="cpu")
    digests = _all_gather_as_lists(group, digest, gather, text)
    if len({shared for shared, _ in digests}) == 1 and not sum(each for _, each in digests):
        return
    padded = list(text.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT))
    texts = _all_gather_as_lists(group, torch.tensor(padded, device="cpu"), gather, text)
    ranks = dist.get_process_group_ranks(group)
    _raise_mismatch(
        {
            rank: bytes(each).decode(errors="replace")
            for rank, each in zip(ranks, texts, strict=True)
        }
    )


def _all_gather_as_lists(group: Any, mine: Tensor, gather: Gather, call: str) -> list[list[int]]:
    """All-gather the tensor `mine`, and return one list for each rank. Raise on a deadlock."""
    everyones = mine.new_empty(group.size() * len(mine))
    deadlocks.wait_for_all(gather(everyones, mine), group, call)
    return everyones.view(group.size(), -1).tolist()


def _raise_mismatch(calls: dict[int, str]) -> None:
    """Raise the error that lists each rank's mismatched call."""
    lines = (f"\n  rank {rank}: {call.strip()}" for rank, call in sorted(calls.items()))
    raise dist.DistBackendError(
        f"The ranks' calls do not match, so NCCL would hang or give garbage.{''.join(lines)}\n"
        "Make every rank of a group reach the same calls, in one order, with one dtype and size."
    )


def _describe_call(name: str, group: Any, given: dict[str, Any]) -> _Call:
    """Summarize a collective's sizes, dtypes and options, to compare them between ranks."""
    if name == "barrier":
        return _Call(name)
    values = [value for value in given.values() if isinstance(value, (Tensor, list))]
    buffers = [leaves for each in values[:2] if (leaves := tensors_in(each))]
    options = (
        [f"root {dist.get_global_rank(group, given['root_rank'])}"] if "root_rank" in given else []
    )
    options += (
        [native.call("name_of_reduction", given["reduce_op"])] if "reduce_op" in given else []
    )
    if name.startswith("all_to_all"):
        received, sent = (
            _all_to_all_counts(name, group, given, side) for side in ("output", "input")
        )
        balance = sum(_transfer_hash(group.rank(), peer, size) for peer, size in enumerate(sent))
        balance -= sum(
            _transfer_hash(peer, group.rank(), size) for peer, size in enumerate(received)
        )
        own = f" that sends {sent} and receives {received}"
        return _Call(f"{name} of {buffers[0][0].dtype}", own, balance)
    # Pick the buffer that every rank can describe: the list of all ranks' tensors, or the rank's
    # own tensor where only the root has that list.
    position = -1 if name.startswith(("gather", "reduce_scatter")) else 0
    return _Call(", ".join([f"{name} of {_describe_sizes(buffers[position])}", *options]))


def _describe_sizes(tensors: list[Tensor]) -> str:
    """Return each tensor's element count and dtype as text, such as "8 torch.float32"."""
    return " and ".join(f"{each.numel()} {each.dtype}" for each in tensors)


def _all_to_all_counts(name: str, group: Any, given: dict[str, Any], side: str) -> list[int]:
    """Return an all-to-all's element count for each rank, on its "input" or "output" `side`."""
    if name == "all_to_all":
        return [each.numel() for each in given[f"{side}_tensors"]]
    tensor, rows = given[side], given[f"{side}_split_sizes"]
    if not rows:
        return [tensor.numel() // group.size()] * group.size()
    return [count * tensor.shape[1:].numel() for count in rows]


def _transfer_hash(source: int, destination: int, size: int) -> int:
    """Hash one transfer, so that the sender's and the receiver's hashes cancel if they agree."""
    return zlib.crc32(f"{source} {destination} {size}".encode())


_counts = WeakKeyDictionary[Any, Counter[str]]()
_ANY_SOURCE = "any source"


def note_a_receive_from_any(group: Any) -> None:
    """Stop matching this rank's receives to sends: a receive from any rank makes it ambiguous."""
    _counts.setdefault(group, Counter())[_ANY_SOURCE] = 1


def require_a_match(name: str, group: Any, tensors: list[Tensor], peer: int, tag: int) -> str:
    """Raise if the peer's matching send or receive has another size or dtype.

    Return a description of the wait, for the deadlock detector. Each side writes its call to the
    store before it looks for the other's, so the later side always finds both.
    """
    me, other = (dist.get_global_rank(group, rank) for rank in (group.rank(), peer))
    route = f"{me} to {other}" if name == "send" else f"{other} to {me}"
    key, counts = f"{group.group_name}/{route}/{tag}", _counts.setdefault(group, Counter())
    counts[key] += 1
    sizes, place = _describe_sizes(tensors), f"{key}/{counts[key]}"
    call = f"{public_name(name)} of {sizes} from rank {route}, at {native.call('current_line')}"
    if (name == "send" or not counts[_ANY_SOURCE]) and me != other:
        store = deadlocks.store()
        store.set(f"{place}/{me}", call)
        if store.check([f"{place}/{other}"]):
            theirs = store.get(f"{place}/{other}").decode()
            if f" of {sizes} from " not in theirs:
                _raise_mismatch({me: call, other: theirs})
    return deadlocks.describe_a_wait(call, key, [other])
