"""The families that can be imported and exported. Each is one file here, and one entry below."""

from meshtrain.pretrained.families import bert, gpt2, gpt_neo, llama, t5

FAMILIES = {
    family.model_type: family
    for family in (
        bert.FAMILY,
        t5.FAMILY,
        gpt2.FAMILY,
        gpt_neo.FAMILY,
        llama.FAMILY,
    )
}
