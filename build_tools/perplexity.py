"""A model's perplexity on a text, counted as `llama-perplexity` counts it."""

import argparse
from pathlib import Path

import numpy as np

import ktiree
from ktiree.engine.model import parts_of

_WINDOW = 512


def perplexity(model: ktiree.Model, text: str) -> float:
    """Over the second half of each whole window. The first half is only context."""
    tokens, losses = np.array(parts_of(model).text.encode_prompt(text)), []
    for window in tokens[: len(tokens) // _WINDOW * _WINDOW].reshape(-1, _WINDOW):
        logits, following = model.logits(window)[_WINDOW // 2 : -1].astype(np.float64), window[_WINDOW // 2 + 1 :]
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), following])
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    print(f"{perplexity(ktiree.load(options.model), options.text.read_text()):.4f}")


if __name__ == "__main__":
    main()
