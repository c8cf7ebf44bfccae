"""The model interface and the shipped models. Importing it registers them with gin."""

from meshtrain.models.bert import MaskedLM
from meshtrain.models.heads import Embedding
from meshtrain.models.interface import Batch, Model
from meshtrain.models.transformer import Transformer

__all__ = ["Batch", "Embedding", "MaskedLM", "Model", "Transformer"]
