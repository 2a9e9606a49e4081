"""Joining several optimisers into one."""

from torch.optim import Optimizer


def group_optimizers(*optimizers: Optimizer | None) -> Optimizer:
    """Return one optimiser that steps as all of ``optimizers`` would, each with its own settings and state.

    They must be of one class. A None, as for a temperature that is fixed, is skipped. A `FlatAdam` with a
    ``max_grad_norm`` is refused, since the joint one would not clip its gradients separately.
    """
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    kinds = {type(optimizer) for optimizer in given}
    if len(kinds) != 1:
        names = [type(optimizer).__name__ for optimizer in given]
        raise ValueError(f"group_optimizers takes optimisers of one class, not {names}.")
    if any(getattr(optimizer, "max_grad_norm", None) is not None for optimizer in given):
        raise ValueError(
            "Each FlatAdam with a max_grad_norm clips its own gradients, which a joint one would not. "
            "Step them one by one, or give one FlatAdam a list of groups."
        )
    # The groups themselves are shared, so that a scheduler of one of the optimisers still has its effect.
    groups = [group for optimizer in given for group in optimizer.param_groups]
    joint = kinds.pop()(groups)  # type: ignore[call-arg]
    for optimizer in given:
        joint.state.update(optimizer.state)
    return joint
