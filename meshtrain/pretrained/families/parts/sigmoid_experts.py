"""DeepSeek-V3's experts, which GLM has too: dense layers first, a shared expert, and sigmoids."""

from meshtrain.models import SharedExperts, SigmoidRouter
from meshtrain.pretrained.families.parts import decoder, experts, shared
from meshtrain.pretrained.family import Config, Conversion, Settings, Weight

_MLP = f"{decoder.LAYER}.mlp"
_BIAS = f"{shared.DECODER_FEED_FORWARD}/choice_bias"

WEIGHTS = [
    *experts.one_by_one(),
    *experts.stacked(),
    *decoder.network(f"{_MLP}.shared_experts", experts.SHARED),
    Weight(f"{_MLP}.gate.e_score_correction_bias", (_BIAS,)),
]
REQUIRED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
IGNORED = [
    *("num_nextn_predict_layers", "num_mtp_layers"),  # Heads that are copied, and never run.
    *("auto_map", "ep_size", "pretraining_tp", "aux_loss_alpha", "seq_aux"),
    *("output_router_logits", "qk_head_dim"),
]


def conversion(defaults: Config) -> Conversion:
    """As in transformers, training moves no balancing bias and adds no loss, unless told to."""

    def read(config: Config, settings: Settings) -> Settings:
        given = {key: config.get(key, default) for key, default in defaults.items()}
        count = config.get("num_local_experts", given["n_routed_experts"])
        size, scale = given["moe_intermediate_size"], given["routed_scaling_factor"]
        shared_size = size * (config.get("n_shared_experts", 1) or 0)
        return {
            "dense_layers": min(given["first_k_dense_replace"] or 0, settings["num_layers"]),
            **experts.read_experts(
                {},
                settings,
                count,
                top_k=config.get("num_experts_per_tok", 8),
                normalize_gates=bool(config.get("norm_topk_prob", True)),
                d_ff=size,
                router=SigmoidRouter(
                    False, given["n_group"], given["topk_group"], scale, bias_rate=0.0
                ),
                shared=SharedExperts(shared_size) if shared_size else None,
            ),
        }

    def write(settings: Settings) -> Config:
        ours = experts.experts_of(settings)
        router, size = decoder.part_or_default(ours.router, SigmoidRouter), ours.d_ff or 1
        return {
            "first_k_dense_replace": settings["dense_layers"],
            "n_routed_experts": ours.num_experts,
            "num_experts_per_tok": ours.top_k,
            "norm_topk_prob": ours.normalizes,
            "moe_intermediate_size": size,
            "n_shared_experts": max(1, ((ours.shared and ours.shared.d_ff) or 0) // size),
            "n_group": router.num_groups,
            "topk_group": router.top_groups,
            "routed_scaling_factor": router.scale,
            "num_nextn_predict_layers": 0,
        }

    return Conversion(read, write)
