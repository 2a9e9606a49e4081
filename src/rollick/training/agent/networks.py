"""The networks that an agent is made of: what comes before an MLP, and the MLP."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from rollick._capture import guard, is_recording
from rollick._capture.watch import Search
from rollick._core.keys import Key
from rollick.data import Composite, TensorSpec
from rollick.modules import MLP, ConvNet, GRUModule
from rollick.training.agent.inputs import Inputs
from rollick.training.settings.common import Settings
from rollick.training.settings.messages import noting
from rollick.training.settings.references import resolve

FEATURES, RECURRENT_FEATURES = "features", "recurrent_features"
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU}
_most_weights = ContextVar("most_weights", default=10**9)


class TooManyWeights(ValueError):
    """A network is refused before anything is allocated for it."""


@contextlib.contextmanager
def at_most_weights(count: int) -> Iterator[None]:
    """Within the block, refuse to build a network that has more weights than this."""
    token = _most_weights.set(count)
    try:
        yield
    finally:
        _most_weights.reset(token)


def require_room(weights: int, setting: str) -> None:
    if weights > _most_weights.get():
        raise TooManyWeights(
            f"With this {setting}, one network has {weights:,} weights, and the limit is "
            f"{_most_weights.get():,}. Choose a smaller one."
        )


def make_mlp(
    settings: Settings, inputs: int, outputs: int | tuple[int, ...], last_gain: float | None = None
) -> MLP:
    """Make an MLP with a run's ``hidden_sizes`` and ``activation``, for a head or a critic of your own.

    Args:
        settings: The run's settings.
        inputs: How many numbers it reads.
        outputs: How many numbers it gives, or their shape.
        last_gain: If given, the layers start with orthogonal weights and zero biases, as is usual for policy
            gradients, and this is the gain of the last layer. By default they start as torch's ``Linear`` does.

    Returns:
        The new network.
    """
    sizes = [inputs, *settings.hidden_sizes, math.prod(outputs) if isinstance(outputs, tuple) else outputs]
    require_room(sum(map(math.prod, itertools.pairwise(sizes))), "hidden_sizes")
    mlp = MLP(inputs, outputs, num_cells=sizes[1:-1], activation_class=_ACTIVATIONS[settings.activation])
    if last_gain is not None:
        layers = [layer for layer in mlp.modules() if isinstance(layer, nn.Linear)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return mlp


class Vision(nn.Module):
    """Reads the last of its inputs with the ConvNet of Mnih et al. (2015), and joins it to the others."""

    _is_pure = True

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.network = ConvNet._atari_convolutions(shape[0])
        self.size = self.network(torch.zeros(1, *shape)).shape[-1]

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat([*inputs[:-1], self.network(inputs[-1])], -1)


class UsersEncoder(nn.Module):
    """Gives a user's module a dict of observations, with exactly one batch dimension."""

    # Acting is replayed with the module in it, as the update is. `forward` has each recording watch the module.
    _is_constant = True

    def __init__(self, name: str, specs: dict[Key, TensorSpec]) -> None:
        super().__init__()
        self.shapes = {key: tuple(spec.shape) for key, spec in specs.items()}
        factory = resolve(name, "encoder")
        if isinstance(factory, nn.Module):
            raise ValueError(
                f"The encoder is a {type(factory).__name__} that is made already, and critics and evaluation need "
                "their own. Give its class, or a function such as lambda spec: copy.deepcopy(module)."
            )
        seen = ", ".join(f"{key!r} of shape {list(shape)}" for key, shape in self.shapes.items())
        with noting(f"The encoder {name} was called with one argument: a spec that holds {seen}."):
            self.network = factory(Composite(specs).clone())
        if not isinstance(self.network, nn.Module):
            raise ValueError(
                f"The encoder {name} returned a {type(self.network).__name__}. It must return an nn.Module "
                "from a dict of observations to features."
            )
        given = f"The encoder {name} was given a dict with a batch of {seen}."
        with torch.no_grad(), noting(given):  # also gives lazy layers their size
            features = self.network.eval()({key: spec.zero([2]) for key, spec in specs.items()})
        self.network.train()
        is_tensor = isinstance(features, Tensor)
        if not is_tensor or features.shape[:-1] != (2,) or features.dtype != torch.float32:
            found = (
                f"{features.dtype} of shape {list(features.shape)}" if is_tensor else type(features).__name__
            )
            raise ValueError(
                f"For a batch of 2, the encoder {name} gave a {found}. It must give a float32 tensor of shape "
                "[batch, features]."
            )
        self.size = features.shape[1]

    def forward(self, *inputs: Tensor) -> Tensor:
        if is_recording():
            _guard_all_read_by(self.network)
        batch = inputs[0].shape[: inputs[0].ndim - len(next(iter(self.shapes.values())))]
        pairs = zip(self.shapes.items(), inputs, strict=True)
        features = self.network({key: value.reshape(-1, *shape) for (key, shape), value in pairs})
        return features.reshape(*batch, self.size)


def _guard_all_read_by(module: nn.Module) -> None:
    """Have the recording made anew when an attribute or a global changes. Its own search ends short of here."""
    search = Search([module])
    for table in search.whole.values():
        guard(table)
    for (_, key), table in search.single.items():
        guard(table, key)


class Trunk(nn.Module):
    """What comes before an MLP: the user's encoder or else a ConvNet for pictures, then a GRU if asked for."""

    _is_pure = True

    def __init__(
        self, settings: Settings, inputs: Inputs, specs: dict[Key, TensorSpec], recurrent_size: int = 0
    ) -> None:
        super().__init__()
        self.in_keys = inputs.out_keys
        self.out_key, self.size = self.in_keys[0], inputs.vector_size
        self.encoder: UsersEncoder | Vision | None = None
        self.recurrence = None
        if settings.encoder:
            self.encoder = UsersEncoder(settings.encoder, specs)
            self.out_key, self.size = FEATURES, self.encoder.size
        elif inputs.image_shape is not None:
            self.encoder = Vision(inputs.image_shape)
            self.out_key, self.size = FEATURES, self.size + self.encoder.size
        if recurrent_size:
            require_room(3 * recurrent_size * (self.size + recurrent_size), "recurrent_size")
            self.recurrence = GRUModule(
                self.size, recurrent_size, in_key=self.out_key, out_key=RECURRENT_FEATURES
            )
            self.out_key, self.size = RECURRENT_FEATURES, recurrent_size

    def stages(self) -> list[TensorDictModuleBase]:
        """Return it as TensorDict modules, of which the last writes ``out_key``. There may be none."""
        encoding = [] if self.encoder is None else [TensorDictModule(self.encoder, self.in_keys, [FEATURES])]
        return encoding + ([] if self.recurrence is None else [self.recurrence])
