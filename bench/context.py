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


def original(lm, passage):
    """The first half, the second alone, and the second under a window that slides."""
    starts = range(0, HALF + 1, STRIDE)
    windows = [losses(lm, passage[start : start + HALF + 1]) for start in starts]
    return windows[0].mean(), windows[-1].mean(), np.mean([each[-STRIDE:] for each in windows[1:]])


def stretched(lm, passage):
    whole = losses(lm, passage)
    return whole[:HALF].mean(), whole[HALF:].mean()


def main():
    args = arguments(__doc__, rows=("345m", "tuned"), passages=20, steps=12)
    row = table("Model", "First 1,024 tokens", "Second 1,024 tokens")

    def tuned(context):
        """On as many tokens at either context."""
        options = {"context": context, "batch": 2 * HALF // context, "steps": args.steps, "dropout": 0, "seed": 0}
        out = args.work / f"context-{context}"
        return treadle.train(model=GPT2, data=args.data / "train", out=out, report={"valid_every": 0}, **options)

    def report(name, short, long):
        lm = treadle.load(short)
        ids = lm.encode(prose(args.data))
        starts = np.linspace(0, len(ids) - 2 * HALF - 1, args.passages, dtype=int)
        passages = [ids[start : start + 2 * HALF + 1] for start in starts]
        first, second, slid = np.mean([original(lm, each) for each in passages], 0)
        lm = treadle.load(long, context=2 * HALF)
        results = {"each half alone": (first, second), f"window sliding by {STRIDE}": (first, slid)}
        results["stretched"] = np.mean([stretched(lm, each) for each in passages], 0)
        for way, values in results.items():
            row(f"{name}, {way}", *(f"{each:.3f}" for each in values))

    if "345m" in args.rows:
        report("GPT-2 345M", GPT2_MEDIUM, GPT2_MEDIUM)
    if "tuned" in args.rows:
        report("GPT-2", GPT2, GPT2)
        report(f"GPT-2 after {args.steps} steps", tuned(HALF), tuned(2 * HALF))


if __name__ == "__main__":
    main()
