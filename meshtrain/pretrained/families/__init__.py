"""The families that can be imported and exported. Each is one file here, and one entry below."""

from meshtrain.pretrained.families import (
    bert,
    deepseek_v3,
    distilbert,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_neo,
    gpt_oss,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    roberta,
    smollm3,
    t5,
)

# A model that was trained from scratch is exported as the first that can express it.
_MODULES = [bert, roberta, distilbert, t5, gpt2, gpt_neo]
_MODULES += [llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, gemma2, gemma3]
_MODULES += [phi3, smollm3, olmo3, ministral3, gemma4, gpt_oss]
_MODULES += [qwen3_5, qwen3_5_moe, deepseek_v3, glm4_moe]
FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
