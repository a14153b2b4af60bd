"""Loss on the two halves of 2,048-token passages, with GPT-2's positions stretched and with them as they were."""

import numpy as np
import torch
import torch.nn.functional as F
from common import GPT2, GPT2_MEDIUM, arguments, prose, table

import treadle

HALF, STRIDE = 1024, 256


def losses(lm, ids):
    """Of each token after the first."""
    return F.cross_entropy(lm.logits(ids[:-1]), torch.tensor(ids[1:]), reduction="none").numpy()


def original(lm, passage, sliding):
    """The first half, the second alone, and the second under a window that slides."""
    starts = range(0, HALF + 1, STRIDE if sliding else HALF)
    windows = [losses(lm, passage[start : start + HALF + 1]) for start in starts]
    return windows[0].mean(), windows[-1].mean(), np.mean([each[-STRIDE:] for each in windows[1:]])


def stretched(lm, passage):
    whole = losses(lm, passage)
    return whole[:HALF].mean(), whole[HALF:].mean()


def main():
    args = arguments(__doc__, rows=("345m", "tuned"), passages=20, steps=12)
    row = table("Model", "First 1,024 tokens", "Second 1,024 tokens")

    def report(name, *values):
        row(name, *(f"{each:.3f}" if each else "" for each in values))

    for name in (GPT2_MEDIUM if each == "345m" else GPT2 for each in args.rows):
        lm, short = treadle.load(name), name.split("/")[1]
        ids = lm.encode(prose(args.data))
        passages = [
            ids[start : start + 2 * HALF + 1]
            for start in np.linspace(0, len(ids) - 2 * HALF - 1, args.passages, dtype=int)
        ]
        first, second, slid = np.mean([original(lm, each, name == GPT2_MEDIUM) for each in passages], 0)
        report(f"{short}, each half alone", first, second)
        if name == GPT2_MEDIUM:
            report(f"{short}, window sliding by {STRIDE}", first, slid)
        lm = treadle.load(name, context=2 * HALF)
        report(f"{short}, stretched", *np.mean([stretched(lm, each) for each in passages], 0))
        if name == GPT2:
            options = {"context": 2 * HALF, "batch": 1, "dropout": 0, "seed": 0, "report": {"valid_every": 0}}
            lm = treadle.load(
                treadle.train(model=name, data=args.data / "train", out=args.work / "long", steps=args.steps, **options)
            )
            report(
                f"{short}, stretched, after {args.steps} steps", *np.mean([stretched(lm, each) for each in passages], 0)
            )


if __name__ == "__main__":
    main()
