"""`asyncrl.Extension`. docs/extensions.md is its manual."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import Spaces
from asyncrl.extensions.batch import ExtensionBatch
from asyncrl.extensions.networks import ObservationEncoder
from asyncrl.learners.base import AlgorithmImplementation, make_algorithm
from asyncrl.models.model import Model
from asyncrl.runs.lookup import PathLike, open_checkpoint
from asyncrl.runs.record import recorded_settings


class Extension(nn.Module):
    """Adds to what a built-in algorithm learns from. Override any of the methods that do nothing here.

    The learner builds it, and trains, saves and restores its parameters and buffers. The actors never see it.
    """

    info_keys: ClassVar[tuple[str, ...]] = ()
    """Entries of the env's `info` that the batch should have, as `info/KEY`. The policy does not see them."""
    capturable: ClassVar[bool] = False
    """Set this if `transform` and `loss` only compute with tensors, so that a graph can replay them."""
    reward_reads_network: ClassVar[bool] = True
    """Clear this if `reward` reads only the batch's fields. They then stay where they are, and no GPU is waited for."""

    config: Config
    observation_space: Any
    action_space: Any
    encoder_size: int
    feature_size: int
    image_axes: dict[str, tuple[int, int]]
    """For each image field, the axes of its height and width, counted from the end."""

    def setup(self) -> None:
        """Build the layers. This gets the extension's entry in `extension_kwargs` as keywords."""

    def transform(self, batch: ExtensionBatch) -> Mapping[str, Tensor]:
        """New values for fields that the network reads, before each update's forward pass."""
        return {}

    def loss(self, batch: ExtensionBatch) -> Mapping[str, Tensor]:
        """Tensors of shape [T, B], or scalars. The mean of `loss` is added to the algorithm's, and all are logged."""
        return {}

    def reward(self, batch: ExtensionBatch) -> Tensor | None:
        """[T, B] to add to the rewards of new trajectories. This batch has T + 1 timesteps, and no gradients."""
        return None

    def is_finished(self, steps: int) -> bool:
        """Whether the extension has nothing more to do after this many steps, and need not be called."""
        return False

    def new_encoder(self) -> ObservationEncoder:
        """A newly initialised encoder like the policy's. It maps a batch to [T, B, encoder_size]."""
        return ObservationEncoder(self._algorithm.spaces, self.config)

    def load_network(self, run: PathLike) -> Callable[[ExtensionBatch], ExtensionBatch]:
        """Another run's frozen network. It maps a batch to the same batch with that network's features and outputs."""
        checkpoint, spaces = open_checkpoint(run)[1], self._algorithm.spaces
        if mismatch := spaces.mismatch(trained_on := Spaces.from_description(checkpoint["spaces"])):
            raise SettingsError(f"The network in {run} does not fit {self.config.env}: {mismatch}.")
        algorithm = make_algorithm(Config(**recorded_settings(checkpoint["config"])), trained_on)
        keeps_previous = self.config.use_prev_action_reward or not self.config.spec.uses_replay
        if algorithm.config.use_prev_action_reward and not keeps_previous:
            raise SettingsError(
                f"The network in {run} reads the previous action and reward, which this run's replay would not keep. "
                "Add --use_prev_action_reward."
            )
        precision = self.config.precision if self._device.type == self.config.device.partition(":")[0] else "fp32"
        model = algorithm.empty_model().place(str(self._device), precision, trainable=False).eval()
        model.load_state_dict(checkpoint["model"])
        return lambda batch: batch.seen_by(model)

    def attach(self, algorithm: AlgorithmImplementation[Any], model: Model) -> None:
        """Fill in the attributes. asyncrl calls this before `setup`."""
        self._algorithm, self._device, spaces = algorithm, model.device, algorithm.spaces
        self.config = algorithm.config
        self.observation_space, self.action_space = spaces.observation_space, spaces.action_space
        self.encoder_size, self.feature_size = model.encoder_size, model.feature_size
        self.image_axes = {
            leaf.name: (-2, -1) if leaf.channels_first or len(leaf.shape) < 3 else (-3, -2)
            for leaf in spaces.obs_leaves
            if leaf.is_image
        }
