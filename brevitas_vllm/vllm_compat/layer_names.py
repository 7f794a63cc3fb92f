"""How a custom operator is told its layer. torch.compile traces these, so they are bound here."""

from .contracts.serving import ENCODE_LAYER_NAME, RESOLVE_LAYER_NAME

encode_layer_name = ENCODE_LAYER_NAME.get()
resolve_layer_name = RESOLVE_LAYER_NAME.get()
