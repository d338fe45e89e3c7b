"""Recognises the GPUs that ktray cannot use by the names that people give them in hardware files."""

import re

from ktray.planner.gpu import NEEDS_AMPERE, NEEDS_NVIDIA

_NVIDIA_BRANDS = r"nvidia|geforce|[rg]tx|tesla|quadro"
_OTHER_VENDORS = {
    "AMD": r"amd|radeon|instinct|vega|strix halo|mi ?\d{2,3}[ax]?|rx ?\d{3,4}|[5-9]\d{3} ?(xtx?|gre)|[rw][5-9]\d00",
    "Intel": r"intel|arc|gaudi|[ab][357][1578]0",
    "Apple": r"apple|m\d (pro|max|ultra)",
    "Huawei": r"huawei|ascend",
    "Moore Threads": r"moore threads|mtt",
}
# The RTX 2050 and RTX 2000 Ada are newer than Turing. Of the RTX 4000, 5000 and 6000, only the Quadros are old.
_OLD_ARCHITECTURES = {
    "Turing": r"20[678]0|16[356]0|titan rtx|rtx titan|quadro rtx|rtx ?8000|t4g?|t10|t(4|6|10|12|20)00|cmp ?[345]0hx",
    "Volta": r"g?v100s?|titan v|xavier",
    "Pascal": r"10[35-8]0|titan xp|p[46]|p40|g?p10[0-6]|p[1-6][02]0{1,2}",
    "Maxwell": r"9[5-8]0|750|titan x|m[146]0|m[2-6]000",
    "Kepler": r"k[1248]0[cmx]?|gtx? ?[67][1-9]0",
}


def problem_by_name(name: str) -> str | None:
    """None for a name that is not known to be unusable, so that cards newer than this list can be planned for."""
    words = re.sub(r"[\s_-]+", " ", name.lower())

    def has(pattern: str) -> bool:
        """As whole words, which people also run together with a brand or a suffix, as in "gtx1080ti"."""
        return bool(re.search(rf"\b(?:[rg]tx?)?(?:{pattern})(?:ti|s|super|xtx?)?\b", words))

    if not re.search(_NVIDIA_BRANDS, words):
        for vendor, pattern in _OTHER_VENDORS.items():
            if has(pattern):
                return f"it is made by {vendor}, and {NEEDS_NVIDIA}"
    for architecture, pattern in _OLD_ARCHITECTURES.items():
        if has(pattern):
            return f"it is a {architecture} card, and {NEEDS_AMPERE}"
    return None
