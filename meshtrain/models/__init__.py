"""The model interface and the shipped models. Importing it registers them with gin."""

from meshtrain.models.bert import Classifier, MaskedLM
from meshtrain.models.decoding import Decoding
from meshtrain.models.experts import ExpertGroup, Experts
from meshtrain.models.generative import EncoderDecoder, LanguageModel
from meshtrain.models.heads import (
    AdaptiveEmbedding,
    Embedding,
    FactorizedEmbedding,
    Mixtape,
    MixtureOfSoftmaxes,
    VocabularyHead,
)
from meshtrain.models.interface import Batch, Model
from meshtrain.models.transformer import Transformer

__all__ = [
    "AdaptiveEmbedding",
    "Batch",
    "Classifier",
    "Decoding",
    "Embedding",
    "EncoderDecoder",
    "ExpertGroup",
    "Experts",
    "FactorizedEmbedding",
    "LanguageModel",
    "MaskedLM",
    "Mixtape",
    "MixtureOfSoftmaxes",
    "Model",
    "Transformer",
    "VocabularyHead",
]
