"""Phase 4: makes the copies that a plan calls for, and puts none of them in place."""

from __future__ import annotations

import torch
from torch import Tensor

from placement._move.plan import Plan
from placement._move.rollback.failure import blame, name_culprit
from placement._move.rules.tensors import Mover
from placement._move.transfer.copier import Copier
from placement._move.transfer.rounding import warn_if_rounded
from placement._walk.identity import IdentityDict, Replacements


def make_copies(plan: Plan, copier: Copier) -> Replacements:
    """For each tensor that we move, and each array that we convert, its new data."""
    if not (plan.steps or plan.arrays):
        return IdentityDict()
    try:
        warn_if_rounded(plan)
        return _of_weights(plan, copier) | _of_data(plan, copier)
    except BaseException as error:
        name_culprit(error, plan.paths, copier.target)
        raise


def _of_weights(plan: Plan, copier: Copier) -> Replacements:
    with torch.no_grad():
        return IdentityDict(
            (leaf.tensor, copier.new_data(leaf.tensor, goal, is_due=True))
            for leaf, _, goal in plan.moved_by(Mover.IN_PLACE)
        )


def _of_data(plan: Plan, copier: Copier) -> Replacements:
    steps, aliases = plan.moved_by(Mover.COPY), IdentityDict[Tensor, Tensor]()
    for group in plan.tied:
        moving = [tensor for tensor in group if tensor in plan.steps]
        aliases.update((alias, moving[0]) for alias in moving[1:])
    steps = [step for step in steps if step.leaf.tensor not in aliases] if aliases else steps
    sources = [(leaf.tensor, leaf.tensor, goal) for leaf, _, goal in steps]
    # A module's buffers are not packed, nor is state that stays behind with its parameter.
    packable = [
        (leaf.tensor, goal)
        for leaf, _, goal in steps
        if not leaf.is_registered and goal == plan.goal_for(leaf.tensor)
    ]
    for array in plan.arrays:
        tensor, goal = _as_tensor(array), plan.goal_for(array)
        sources.append((array, tensor, goal))
        packable += [(tensor, goal)] if goal.changes(tensor) else []
    uncast = {id(tensor) for tensor, goal in packable if goal.dtype is None}
    copier.shared_copies([tensor for tensor, _ in packable], plan.request.goal, uncast)
    copies = IdentityDict((old, copier.shared_copy(tensor, goal)) for old, tensor, goal in sources)
    copies.update((alias, copies[first].detach()) for alias, first in aliases.items())
    return copies


def _as_tensor(array: object) -> Tensor:
    from placement._move.transfer.arrays import as_tensor  # which imports NumPy

    try:
        return as_tensor(array)
    except Exception as error:
        blame(error, array)
        raise
