"""The settings and the tensors of a decoder whose feed-forward layers are mixtures of experts."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshtrain.models import Experts
from meshtrain.pretrained.families.parts import shared
from meshtrain.pretrained.families.parts.decoder import LAYER
from meshtrain.pretrained.family import Config, Settings, Weight

EACH = f"{shared.DECODER_FEED_FORWARD}/group_0/layer_0"  # The scope of the experts' variables.
SHARED = f"{shared.DECODER_FEED_FORWARD}/shared"

_DEFAULT_BALANCE_COEFFICIENT = 0.001


def read_experts(
    config: Config, settings: Settings, count: int, top_k: int, normalize_gates: bool, **parts: Any
) -> Settings:
    """Experts that drop no token, and have a balance loss only if transformers would add one.

    Their coefficient is for a mean over layers and a sum over choices. Ours is the other way round.
    """
    coefficient = config.get("router_aux_loss_coef", _DEFAULT_BALANCE_COEFFICIENT)
    if not config.get("output_router_logits"):
        coefficient = 0.0
    experts = Experts(
        count,
        top_k,
        capacity_factor=None,
        balance_weight=coefficient * top_k / settings["num_layers"],
        normalize_gates=normalize_gates,
        **parts,
    )
    return {"experts": experts}


def experts_of(settings: Settings) -> Experts:
    """What to write. For a model with none it is one expert, which then fails to read back."""
    return settings["experts"] or Experts(num_experts=1, top_k=1, d_ff=1)


def router(theirs: str) -> Weight:
    return Weight(f"{theirs}.weight", (f"{shared.DECODER_FEED_FORWARD}/router",), transposed=True)


def one_by_one(
    theirs: str = f"{LAYER}.mlp", names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> Iterator[Weight]:
    """The router, and each expert's tensors. `names` are for the gate, linear and down layers."""
    yield router(f"{theirs}.gate")
    for name, ours in zip(names, ("gate", "linear", "down"), strict=True):
        yield from shared.linear(f"{theirs}.experts.{{}}.{name}", f"{EACH}/{ours}", bias=False)


def stacked(theirs: str = f"{LAYER}.mlp") -> Iterator[Weight]:
    """The experts as transformers 5 holds them."""
    gate_and_up = f"{EACH}/gate/kernel", f"{EACH}/linear/kernel"
    yield Weight(f"{theirs}.experts.gate_up_proj[{{}}]", gate_and_up, transposed=True)
    yield Weight(f"{theirs}.experts.down_proj[{{}}]", (f"{EACH}/down/kernel",), transposed=True)
