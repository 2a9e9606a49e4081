"""Whether a user's encoder is the same once it is built anew and loaded, as evaluation, `load` and `resume` do."""

import warnings

import torch
from torch import Tensor

from rollick._core.saving.generators import own_generators
from rollick.training.agent.policy import Agent
from rollick.training.algorithms.base import make_agent

_ROWS = 4
_NOT_SAVED = (
    "gives other features once it is built anew and its state_dict is loaded, so evaluation and the saved policy "
    "are not what is trained. Keep its tensors in parameters or with register_buffer, and its layers in "
    "attributes or an nn.ModuleList."
)


def require_rebuildable(agent: Agent) -> None:
    """Raise unless the encoder's factory and its ``state_dict`` give the same encoder again."""
    rebuilt, name = _rebuilt(agent), agent.settings.encoder
    if set(rebuilt.parameters()) & set(agent.parameters()):
        raise ValueError(
            f"The encoder {name} returns the same weights at each call, and critics and evaluation need their "
            "own. Build the layers inside it, or use a copy.deepcopy of those that you have."
        )
    if not _encodes_alike(agent, rebuilt):
        raise ValueError(f"The encoder {name} {_NOT_SAVED}")


def warn_unless_rebuildable(agent: Agent) -> None:
    """Say so if training has changed something in the encoder that is not saved."""
    if not _encodes_alike(agent, _rebuilt(agent)):
        warnings.warn(f"The encoder {agent.settings.encoder} now {_NOT_SAVED}", stacklevel=4)


def _rebuilt(agent: Agent) -> Agent:
    with own_generators(agent.settings.seed + 1):  # so that what it draws and does not save differs
        return make_agent(agent.settings, agent.specs)


@torch.no_grad()
def _encodes_alike(agent: Agent, rebuilt: Agent) -> bool:
    ours, theirs = agent.trunk.encoder, rebuilt.trunk.encoder
    assert ours is not None and theirs is not None
    theirs.to(agent.settings.device).train(ours.training).load_state_dict(ours.state_dict())
    features = []
    for encoder in (ours, theirs):
        with own_generators(0):
            features.append(encoder(*_some_inputs(agent)).cpu())
    return torch.allclose(features[0], features[1], rtol=1e-4, atol=1e-6, equal_nan=True)


def _some_inputs(agent: Agent) -> list[Tensor]:
    """Whole numbers stay small, since they may be looked up in an embedding."""
    inputs = [
        torch.rand(_ROWS, *spec.shape)
        if spec.dtype.is_floating_point
        else spec.project(torch.ones(_ROWS, *spec.shape, dtype=spec.dtype))
        for spec in agent.preprocessing.specs
    ]
    return [each.to(agent.settings.device) for each in inputs]
