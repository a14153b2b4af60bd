"""Functions for `loss=` and `on_step=` that other processes can import."""

import json

import torch
import torch.nn.functional as F


def smoothed(logits, targets):
    return F.cross_entropy(logits, targets, label_smoothing=0.2, reduction="none")


def watch_and_stop(path, metrics, lm):
    seen = [metrics["step"], float(lm.score("The loom").sum()), lm.generate("The", max_tokens=3, seed=0).tokens]
    with open(path, "a") as file:
        print(json.dumps(seen), file=file)
    return metrics["step"] == 3


@torch.no_grad()
def shrink(metrics, lm):
    lm.model.decoder.norm.weight.mul_(0.5)


def fail_at_2(metrics, lm):
    return 1 / (metrics["step"] - 2) > 1


def leave_hook(metrics, lm):
    lm.model.head.register_forward_hook(print)
