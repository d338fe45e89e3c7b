"""Records which experts real Granite 3.1 1B-A400M chooses for each token of real text, teacher-forced.

    python -m benchmarks.trace_routing trace.npz

The file holds `ids` [tokens, layers, top k], with the documents one after another, and their `lengths` and `names`.
"""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from tests.support.granite import TEXT, granite_folder

CONVERSATION = [
    "My sourdough keeps coming out flat and dense. The starter is three weeks old. What am I doing wrong?",
    "A flat, dense loaf usually means that the dough did not ferment enough, and with a young starter that is the "
    "first thing to check. Feed it equal weights of flour and water, mark the jar, and see whether it doubles within "
    "six hours. If it takes longer, feed it twice a day for a week and keep it somewhere warm.\n\nIf the starter is "
    "lively, look at the first rise. Go by the dough and not by the clock: it should grow by half, wobble when you "
    "shake the bowl, and show bubbles along the sides. In a cold kitchen that can take ten hours.",
    "It's about 17 degrees in there, so that might be it. I want to take a few loaves to my sister in Lyon on "
    "Saturday. Can you help me scale the recipe? One loaf is 500 g flour, 350 g water, 100 g starter and 10 g salt.",
    "Of course. For three loaves, multiply everything by three:\n\n- **Flour:** 1,500 g\n- **Water:** 1,050 g\n"
    "- **Starter:** 300 g\n- **Salt:** 30 g\n\nThat makes 2,880 g of dough, or 960 g a loaf. Mix it on Thursday "
    "evening, let it rise overnight, shape it on Friday morning and leave it in the fridge until you bake. Let the "
    "loaves cool completely and carry them in paper, since plastic softens the crust.",
    "Thanks! Could you write her a short message in French to say that my train gets in at half past two?",
    "Salut ! Mon train arrive samedi à 14 h 30 à la gare de la Part-Dieu. N'achète pas de pain : j'en apporte trois, "
    "faits maison. J'ai hâte de te voir !\n\nIt says that you arrive on Saturday at 2:30, and that she should not buy "
    "bread because you are bringing three home-made loaves. I assumed Part-Dieu, so change that if your ticket names "
    "another station.",
    "Perfect. Out of curiosity, why does it taste sour at all? Ordinary bread has yeast too.",
    "The sourness comes from bacteria, not from yeast. A starter is a community of wild yeasts and lactic acid "
    "bacteria, in which the bacteria are far more numerous. The yeasts make most of the carbon dioxide that lifts the "
    "dough, while the bacteria turn sugars into lactic acid, which is mild like yoghurt, and acetic acid, which is "
    "sharp like vinegar. Baker's yeast works so quickly that bacteria have no time to matter. A cool, slow rise "
    "favours the sharper flavour, so your cold kitchen has at least one advantage.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=768, help="the most from each document")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(granite_folder())
    model = transformers.AutoModel.from_pretrained(granite_folder(), dtype=torch.bfloat16)
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(CONVERSATION)]
    documents = {
        "chat": tokenizer.apply_chat_template(turns, tokenize=False),
        "code": tokenizer.eos_token + inspect.getsource(argparse.HelpFormatter),
        "manual": tokenizer.eos_token + topics["execmodel"],
        "miscellany": tokenizer.eos_token + TEXT,
    }
    traces = [routing(model, tokenizer.encode(text)[: options.tokens]) for text in documents.values()]
    lengths = [len(trace) for trace in traces]
    np.savez_compressed(options.output, ids=np.concatenate(traces), lengths=lengths, names=list(documents))
    print(f"Wrote {options.output}: {dict(zip(documents, lengths, strict=True))}")


@torch.inference_mode()
def routing(model: transformers.PreTrainedModel, tokens: list[int]) -> np.ndarray:
    """uint8 [tokens, layers, top k], each layer's strongest expert first."""
    chosen: list[torch.Tensor] = []
    hooks = [
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        for layer in model.layers
    ]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).numpy().astype(np.uint8)


if __name__ == "__main__":
    main()
