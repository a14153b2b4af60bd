"""Count the pairs that are too long for a row, and so lose some of their text."""

import numpy as np

from treadle.data.corpus import LENGTH, Corpus
from treadle.data.objectives import Objective
from treadle.data.summary import counted


def describe_cuts(corpus: Corpus, objective: Objective) -> list[str]:
    limits = objective.limits
    shortest_row = min(limits.context, limits.target_context or limits.context)
    may_be_cut = corpus.documents[:, LENGTH] + len(objective.pair_head) >= shortest_row
    cut = {"the middle of the prompt": 0, "the end of the response": 0}
    for document in np.flatnonzero(corpus.is_pair & may_be_cut).tolist():
        prompt, response, scored = corpus.read_pair(document)
        kept_prompt, kept_response = objective.pair_lengths(len(prompt), scored)
        cut["the middle of the prompt"] += kept_prompt < len(prompt)
        cut["the end of the response"] += kept_response < len(response)
    return [
        f"  cut from {counted(count, 'examples')} to fit the context of {limits.context}: {part}"
        for part, count in cut.items()
        if count
    ]
