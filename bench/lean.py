"""Held-out loss after 100 steps of GPT-2: Adafactor at its default rate, against AdamW at three rates."""

from common import GPT2, arguments, table

import treadle


def main():
    args = arguments(__doc__, context=128)
    shared = {"model": GPT2, "data": args.data / "train", "context": args.context, "batch": 1, "dropout": 0, "seed": 0}
    shared |= {"sample_every": 0, "report": {"valid_every": 100, "valid_tokens": 4096}}

    def loss(optimizer, lr, steps=100):
        return treadle.train(
            **shared, out=args.work / f"{optimizer}-{lr}", optimizer=optimizer, lr=lr, steps=steps
        ).valid_loss

    before = loss("adafactor", 0, steps=1)
    results = {f"adamw at {lr:g}": loss("adamw", lr) for lr in (1.25e-5, 3.75e-5, 1.1e-4)}
    best = before - min(results.values())
    results = {"before": before, **results, "adafactor": loss("adafactor", None)}
    row = table("Optimizer", "Held-out loss", "Share of the best gain")
    for name, value in results.items():
        row(name, f"{value:.4f}", f"{(before - value) / best:.0%}")


if __name__ == "__main__":
    main()
