"""The tensor types that GGUF files may have and ktray does not read, by their numbers."""

import gguf

# The `gguf` package is released later than llama.cpp, and may lack its newest types.
_LLAMA_CPP = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_LLAMA_CPP |= {40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}
_WITHDRAWN = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}


def _numbered(first: int, names: str) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


# A suffix such as _R4 marks a type whose rows are interleaved in fours.
_IK_LLAMA_CPP = {
    **_numbered(133, "Q6_0 IQ1_BN IQ2_BN Q8_K64 IQ2_K IQ3_K IQ4_K IQ5_K IQ6_K"),
    **_numbered(144, "IQ4_KS IQ2_KS IQ4_KSS"),
    **_numbered(151, "Q8_KV IQ5_KS IQ2_KT IQ3_KT IQ4_KT IQ3_KS IQ2_KL IQ1_KT Q1_0_G128_R8 PQ2_0_R8 PTQ1_0_R8"),
    **{168: "NVFP4_KS", 202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8"},
    **_numbered(210, "Q2_K_R4 Q3_K_R4 Q4_K_R4 Q5_K_R4 Q6_K_R4"),
    **_numbered(216, "IQ2_XXS_R4 IQ2_XS_R4 IQ3_XXS_R4 IQ1_S_R4 IQ4_NL_R4 IQ3_S_R4 IQ2_S_R4 IQ4_XS_R8"),
    **{229: "IQ1_M_R4", 230: "BF16_R16", 233: "Q6_0_R4", 335: "IQ2_BN_R4"},
    **_numbered(337, "IQ2_K_R4 IQ3_K_R4 IQ4_K_R4 IQ5_K_R4"),
    **_numbered(344, "IQ4_KS_R4 IQ4_KS_R16 IQ3_KS_R16 IQ5_KS_R16"),
    **_numbered(352, "IQ5_KS_R4 MXFP4_R8 Q2_0_R8"),
    **_numbered(396, "Q8_0_R16 Q8_K_R16 Q8_KV_R8 Q8_K_R8"),
}
_ORIGINS = {
    "llama.cpp": _LLAMA_CPP,
    "old versions of llama.cpp": _WITHDRAWN,
    "ik_llama.cpp": _IK_LLAMA_CPP,
    "BitNet": {36: "I2_S"},
    "PrismML's fork of llama.cpp": {142: "PQ2_0", 143: "PTQ1_0"},
}


def describe_type(number: int) -> str:
    for origin, names in _ORIGINS.items():
        if number in names:
            return f"{names[number]}, from {origin}"
    return f"number {number}, which is from a fork of llama.cpp or newer than this ktray"
