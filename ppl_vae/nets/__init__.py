"""Networks written once for both back ends."""

from ppl_vae.nets.conv import ConvDecoder, ConvEncoder
from ppl_vae.nets.layers import Conv, Embedding, Layer, Linear, Norm
from ppl_vae.nets.mlp import MLP

__all__ = ["MLP", "Conv", "ConvDecoder", "ConvEncoder", "Embedding", "Layer", "Linear", "Norm"]
