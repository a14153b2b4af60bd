"""`lm.score` and `lm.hidden_states` against `evaluate`, on the same paragraphs, whose losses must agree."""

import math
import tempfile

from common import GPT2, arguments, in_turn, prose, table

import treadle
from treadle.console import console


def rates(lm, texts):
    """Tokens/s of each call. A model that reads its input bidirectionally is scored on pairs."""
    halves = [(text[: len(text) // 2].rstrip(), text[len(text) // 2 :].strip()) for text in texts]
    if lm.config.arch == "causal":
        records, given = [{"text": text} for text in texts], [texts]
    else:
        records = [{"prompt": prompt, "response": response} for prompt, response in halves]
        # `evaluate` also scores the end of a response.
        ends = [[*lm.tokenizer.encode(response), lm.tokenizer.roles.end] for _, response in halves]
        given = [[prompt for prompt, _ in halves], ends]
    expected, scores = treadle.evaluate(lm, records), lm.score(*given)
    nats = -sum(float(each.sum()) for each in scores)
    assert math.isclose(nats / expected["tokens"], expected["loss"], rel_tol=1e-4)
    contestants = {
        "evaluate": lambda _: treadle.evaluate(lm, records),
        "score": lambda _: lm.score(*given),
        "hidden_states": lambda _: lm.hidden_states(texts),
    }
    tokens = sum(map(len, lm.encode(texts)))
    return [tokens / seconds for seconds in in_turn(contestants, 3).values()]


def main():
    args = arguments(__doc__, texts=100)
    console.quiet = True
    paragraphs = [" ".join(each.split()) for each in prose(args.data, "valid").split("\n\n")]
    texts = [each for each in paragraphs if 100 < len(each) < 700][: args.texts]
    row = table("Model", "evaluate", "score", "hidden_states", "score against evaluate")
    with tempfile.TemporaryDirectory() as out:
        options = {"data": args.data / "valid", "steps": 1, "report": {"valid_every": 0}}
        prefix = treadle.train(model="tiny", arch="prefix", out=out, **options)
        for name, model in {"GPT-2": GPT2, "T5-small": "google-t5/t5-small", "`tiny`, prefix": prefix}.items():
            found = rates(treadle.load(model), texts)
            row(name, *found, f"{found[1] / found[0]:.0%}")


if __name__ == "__main__":
    main()
