"""Ways to train a model, for `METHOD`. docs/post_training.md describes them."""

from meshtrain.methods.distillation import Distillation
from meshtrain.methods.dpo import DPO, IPOLoss, PreferenceLoss, SigmoidLoss, SupervisedLoss
from meshtrain.methods.grpo import GRPO
from meshtrain.methods.interface import HostBatch, Method, OwnLoss
from meshtrain.methods.rollouts import Completion, Rollouts

__all__ = [
    "DPO",
    "GRPO",
    "Completion",
    "Distillation",
    "HostBatch",
    "IPOLoss",
    "Method",
    "OwnLoss",
    "PreferenceLoss",
    "Rollouts",
    "SigmoidLoss",
    "SupervisedLoss",
]
