"""Span corruption against UL2 on each architecture at equal compute, and GPT-2 before and after UL2R."""

from common import GPT2, RECIPES, arguments, table

import treadle
from treadle.training.flops import training_flops
from treadle.training.job import Job
from treadle.training.plan.workload import build_workload


def steps_for(flops, recipe, options):
    workload = build_workload(Job.of(recipe, **options), None, 1, None)
    examples = [example for row in workload.rows.rows(0, 50 * workload.batch) for example in row]
    return round(50 * flops / training_flops(workload.config, examples))


def losses(model, valid, windows):
    results = (treadle.evaluate(model, valid, objective=name, limit=windows) for name in ("span", "prefix-lm"))
    return [f"{each['loss']:.3f}" for each in results]


def main():
    args = arguments(__doc__, rows=("scratch", "ul2r"), teraflops=20.0, ul2r_steps=150)
    data = {"data": [str(args.data / "train")], "valid": [str(args.data / "valid")], "seed": 0}
    row = table("Model", "Objective", "Steps", "Infilling loss", "Continuation loss")
    for arch in ("causal", "prefix", "encoder-decoder") if "scratch" in args.rows else ():
        for objective in ("span", "ul2"):
            options = {**data, "arch": arch, "objective": objective, "out": str(args.work / f"{arch}-{objective}")}
            steps = steps_for(args.teraflops * 1e12, RECIPES / "ul2.toml", options)
            treadle.train(RECIPES / "ul2.toml", **options, steps=steps)
            row(f"tiny, {arch}", objective, steps, *losses(options["out"], data["valid"], 300))
    if "ul2r" in args.rows:
        row("GPT-2", "as published", 0, *losses(GPT2, data["valid"], 60))
        report = {"valid_every": 0}
        run = treadle.train(
            RECIPES / "ul2r-gpt2.toml", **data, out=args.work / "ul2r", steps=args.ul2r_steps, report=report
        )
        row("GPT-2, prefix", "ul2r", run.steps, *losses(run.out, data["valid"], 60))


if __name__ == "__main__":
    main()
