"""Building the core that the settings name."""

from torch import Tensor

from asyncrl.config.settings import ModelSettings
from asyncrl.models.cores import GRU, LSTM, Core, StackedCores
from asyncrl.models.custom_core import CustomCore
from asyncrl.models.layers import mlp, skip_init
from asyncrl.models.min_gru import MinGRU
from asyncrl.models.transformer import Transformer


class MatchedMlpCore(Core):
    """Two dense layers with about as many parameters as the recurrent core, for `match_rnn_parameters`."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__(size := settings.rnn_size)
        with skip_init():
            rnn_parameters = sum(p.numel() for p in _recurrent_core(inputs, settings).parameters())
        per_unit = 3 if settings.layer_norm else 1
        hidden = max(round((rnn_parameters - per_unit * size) / (inputs + per_unit + size)), 1)
        self.layers = mlp(inputs, (hidden, size), settings)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers(features).float(), state


def make_core(inputs: int, settings: ModelSettings) -> Core:
    if settings.use_rnn:
        return _recurrent_core(inputs, settings)
    return MatchedMlpCore(inputs, settings) if settings.match_rnn_parameters else Core(inputs)


def _recurrent_core(inputs: int, settings: ModelSettings) -> Core:
    layers = [_layer(inputs, settings)]
    while len(layers) < settings.rnn_num_layers:
        layers.append(_layer(layers[-1].size, settings))
    return StackedCores(layers) if len(layers) > 1 else layers[0]


def _layer(inputs: int, settings: ModelSettings) -> Core:
    match settings.rnn_type:
        case "gru":
            return GRU(inputs, settings.rnn_size)
        case "lstm":
            return LSTM(inputs, settings.rnn_size)
        case "mingru":
            return MinGRU(inputs, settings.rnn_size)
        case "transformer":
            return Transformer(inputs, settings.rnn_size, settings.rnn_window)
    return CustomCore(inputs, settings)
