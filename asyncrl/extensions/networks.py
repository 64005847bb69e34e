"""Networks that an extension can ask for."""

from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.extensions.batch import ExtensionBatch
from asyncrl.models.encoders import actor_spaces
from asyncrl.models.model import make_encoder


class ObservationEncoder(nn.Module):
    """It reads observations as the policy's encoder does, after the policy's normalisers."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.encoder = make_encoder(actor_spaces(spaces, config), config)
        self.size: int = sum(self.encoder.sizes)

    def forward(self, batch: ExtensionBatch) -> Tensor:
        return self.encoder(*batch.encoder_inputs).unflatten(0, batch["first"].shape)
