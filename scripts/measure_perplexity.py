"""Compare bundles of a language model with PyTorch, on the start of each of some texts.

    python scripts/measure_perplexity.py MODEL BUNDLE ... --texts FILE ... [--tokens N]

MODEL is a name on the Hugging Face Hub, or a folder. The bundles are evaluated in integers, which
gives the core's bits. The divergence is Kullback and Leibler's, from PyTorch's predictions, in nats
a token. It varies far less from one passage to the next than the rise in perplexity does.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import matloom
from matloom.spec.model.evaluate import evaluate

#: A text is cut into pieces of this many tokens, and each is read with no context.
LENGTH = 128


def pieces(path, tokenizer, tokens):
    text = " ".join(path.read_text(encoding="utf-8").split())
    ids = tokenizer(text[: 16 * tokens], return_tensors="pt").input_ids[0, :tokens]
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def predictions(logits):
    return torch.as_tensor(logits)[:, :-1].log_softmax(dim=-1)


def of_bundle(bundle, ids):
    inputs = {"input_ids": ids.numpy(), "attention_mask": np.ones(ids.shape, np.int64)}
    return predictions(evaluate(bundle.graph, inputs)[0]["logits"])


def compare(model, bundles, ids):
    """Print a line for each bundle."""
    losses, divergences = {name: [] for name in (None, *bundles)}, {name: [] for name in bundles}
    for batch in ids.split(4):
        theirs, following = predictions(model(batch).logits), batch[:, 1:, None]
        losses[None].append(-theirs.gather(-1, following))
        for name, bundle in bundles.items():
            ours = of_bundle(bundle, batch)
            losses[name].append(-ours.gather(-1, following))
            divergences[name].append((theirs.exp() * (theirs - ours)).sum(dim=-1))
    reference = torch.cat(losses[None])
    for name in bundles:
        growth = torch.cat(losses[name]) - reference
        error = growth.std() / growth.numel() ** 0.5
        print(
            f"  {name}: perplexity {reference.mean().exp():.2f} in PyTorch, "
            f"{growth.mean().expm1():+.1%} (standard error {error:.1%}); "
            f"divergence {torch.cat(divergences[name]).mean():.4f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--texts", nargs="+", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    for path in args.bundles:
        print(f"{path.name}: {8 * path.stat().st_size / model.num_parameters():.2f} bits a weight")
    bundles = {path.name: matloom.load(path) for path in args.bundles}
    for path in args.texts:
        ids = pieces(path, tokenizer, args.tokens)
        print(f"{path.name}, {ids.numel():,} tokens")
        with torch.no_grad():
            compare(model, bundles, ids)


if __name__ == "__main__":
    main()
