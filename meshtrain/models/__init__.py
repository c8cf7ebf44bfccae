"""The model interface and the shipped models. Importing it registers them with gin."""

from meshtrain.models.autoencoder import Autoencoder
from meshtrain.models.images import VGG, Perceptron, RecurrentNetwork, ResNet
from meshtrain.models.interface import Batch, Model, adjustable
from meshtrain.models.text.bert import Classifier, MaskedLM
from meshtrain.models.text.decoding import Decoding
from meshtrain.models.text.generative import EncoderDecoder, LanguageModel
from meshtrain.models.text.heads import (
    AdaptiveEmbedding,
    Embedding,
    FactorizedEmbedding,
    Mixtape,
    MixtureOfSoftmaxes,
)
from meshtrain.models.transformer.block import ScaledBlock, TransformerBlock
from meshtrain.models.transformer.experts.mixture import ExpertGroup, Experts
from meshtrain.models.transformer.experts.routers import NormedRouter, Router
from meshtrain.models.transformer.experts.shared import NormedSharedExperts, SharedExperts
from meshtrain.models.transformer.experts.sigmoid_router import SigmoidRouter
from meshtrain.models.transformer.feed_forward import ClampedSwiGLU, FeedForward
from meshtrain.models.transformer.layer import Mixer
from meshtrain.models.transformer.layer_embeddings import LayerEmbeddings
from meshtrain.models.transformer.mixers.attention import Attention
from meshtrain.models.transformer.mixers.delta_net import GatedDeltaNet
from meshtrain.models.transformer.mixers.gates import GatedAttention
from meshtrain.models.transformer.mixers.latent import LatentAttention
from meshtrain.models.transformer.mixers.normed_values import NormedValueAttention
from meshtrain.models.transformer.mixers.sharpened import SharpenedAttention
from meshtrain.models.transformer.mixers.sinks import SinkAttention
from meshtrain.models.transformer.rotary import (
    LinearRotary,
    Llama3Rotary,
    LongRotary,
    ProportionalRotary,
    Rotary,
    YarnRotary,
)
from meshtrain.models.transformer.stack import Transformer
from meshtrain.models.unet import UNet3D
from meshtrain.models.wide_deep import WideAndDeep

__all__ = [
    "VGG",
    "AdaptiveEmbedding",
    "Attention",
    "Autoencoder",
    "Batch",
    "ClampedSwiGLU",
    "Classifier",
    "Decoding",
    "Embedding",
    "EncoderDecoder",
    "ExpertGroup",
    "Experts",
    "FactorizedEmbedding",
    "FeedForward",
    "GatedAttention",
    "GatedDeltaNet",
    "LanguageModel",
    "LatentAttention",
    "LayerEmbeddings",
    "LinearRotary",
    "Llama3Rotary",
    "LongRotary",
    "MaskedLM",
    "Mixer",
    "Mixtape",
    "MixtureOfSoftmaxes",
    "Model",
    "NormedRouter",
    "NormedSharedExperts",
    "NormedValueAttention",
    "Perceptron",
    "ProportionalRotary",
    "RecurrentNetwork",
    "ResNet",
    "Rotary",
    "Router",
    "ScaledBlock",
    "SharedExperts",
    "SharpenedAttention",
    "SigmoidRouter",
    "SinkAttention",
    "Transformer",
    "TransformerBlock",
    "UNet3D",
    "WideAndDeep",
    "YarnRotary",
    "adjustable",
]
