"""Compares logits with a transformers model whose top-k choices, of experts or of an indexer's keys, may nearly tie.

Rounding decides a near tie, differently on each CPU. So the reference may decide such a tie the other way, and
every row must then keep the bound.
"""

import itertools

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

MARGIN = 0.02  # Of the standard deviation of a token's scores.
MAX_TRIES = 12  # For each row that is off.


class _TopK(TorchFunctionMode):
    """Lists the near ties as (token, margin, call, row, winner, loser), and swaps the ranks of those in `flipped`."""

    def __init__(self, tokens, flipped):
        super().__init__()
        self.tokens, self.flipped, self.ties, self.calls = tokens, flipped, [], 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function not in (torch.topk, torch.Tensor.topk) or arguments[0].shape[-2] != self.tokens:
            return function(*arguments, **options)
        self.calls += 1
        k, rows = options.get("k") or arguments[1], arguments[0].flatten(end_dim=-2)  # A token's, in each head.
        # torch decides an exact tie arbitrarily. Here the lower index wins, as in transformers' deterministic mode.
        values, order = (each.numpy() for each in rows.sort(descending=True, stable=True))
        for row, scores in enumerate(values):
            scores = scores[scores > -1e30]  # The others are masked, as infinite ones are forced.
            spread = scores[scores < 1e30].std() if len(scores) > k else 0
            for winner, loser in itertools.product(range(max(k - 3, 0), k), range(k, min(k + 3, len(scores)))):
                if (gap := scores[winner] - scores[loser]) <= MARGIN * spread:
                    self.ties.append((row % self.tokens, gap / (spread or 1), self.calls, row, winner, loser))
        for _, _, call, row, winner, loser in self.flipped:
            if call == self.calls:
                order[row, [winner, loser]] = order[row, [loser, winner]]
        indices = torch.from_numpy(order[:, :k].copy()).reshape(*arguments[0].shape[:-1], k)
        return torch.return_types.topk((arguments[0].gather(-1, indices), indices))


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def closest_reference(model, tokens, logits, bound):
    """Returns the model's logits for `tokens`, with those near ties flipped that bring them closer to `logits`."""

    def run(flipped):
        with torch.no_grad(), _TopK(len(tokens), flipped) as mode:
            expected = model(torch.tensor([tokens])).logits[0].double().numpy()
        return expected, row_errors(logits, expected), mode.ties

    flipped = []
    expected, errors, ties = run(flipped)
    while (errors > bound).any():
        row = int(np.argmax(errors > bound))
        # Usually the tie is this token's own, but a recurrent layer remembers an earlier one for a while.
        candidates = sorted((tie for tie in ties if tie[0] <= row), key=lambda tie: (-tie[0], tie[1]))
        for tie in [tie for tie in candidates if tie not in flipped][:MAX_TRIES]:
            outcome = run([*flipped, tie])
            if outcome[1][row] < 0.9 * errors[row] and (outcome[1][:row] <= bound).all():
                (expected, errors, ties), flipped = outcome, [*flipped, tie]
                break
        else:
            break
    return expected
