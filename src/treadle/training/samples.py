"""Using the model while it trains: for samples, and for the user's `on_step`."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from treadle.console import printable
from treadle.data.corpus import LENGTH, PROMPT
from treadle.data.objectives import PAIR
from treadle.errors import TreadleError
from treadle.language_model import GAP, LanguageModel
from treadle.model import Tokens
from treadle.parallel.process_group import ProcessGroup
from treadle.parallel.sharded_model import ShardedModel
from treadle.sampling.defaults import sampler_of
from treadle.settings.sampling import Sampling
from treadle.training.plan.workload import Workload


@contextlib.contextmanager
def live_model(sharded: ShardedModel, workload: Workload, group: ProcessGroup) -> Iterator[LanguageModel | None]:
    """The model in training, for the first process to use. Every process must enter, and the others get None.

    Where the weights are divided, the first process sends each forward pass's tokens to the others, which repeat it.
    """
    model = sharded.model
    options: dict[str, Any] = {"context": workload.context, "speculate": False, "family": workload.origin.family}
    if not sharded.split.divides_weights:
        yield LanguageModel(model, workload.tokenizer, **options) if group.is_first else None
        return

    # A forward pass takes the decoder's tokens, and the encoder's or None.
    def send(_: Any, inputs: tuple[Tokens | None, ...]) -> None:
        group.broadcast([(tokens.ids.cpu().numpy(), tokens.documents) for tokens in inputs if tokens is not None])

    try:
        if group.is_first:
            with model.register_forward_pre_hook(send, prepend=True):
                yield _DividedModel(model, workload.tokenizer, **options, shared=False)
            group.broadcast(None)
        else:
            while (inputs := group.broadcast(list[Any]())) is not None:
                with torch.no_grad():
                    model(*(Tokens.pack([ids], documents, sharded.device) for ids, documents in inputs))
            yield None
    finally:
        sharded.reshard()


class _DividedModel(LanguageModel):
    """One process's view of a model whose weights are divided. It can score and generate, without a cache."""

    def sampling(self, options: Mapping[str, Any], may_search: bool = True) -> Sampling:
        return super().sampling({**options, "cache": False}, may_search)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TreadleError("The weights are divided among processes. Load one of the run's checkpoints for this.")

    checkpoint = hidden_states = _refuse
    model = property(_refuse)


def draw_sample(lm: LanguageModel, workload: Workload, prompt: str | None, length: int) -> str:
    """A gap filled after span corruption, and else a continuation or an answer. By default the prompt is held out."""
    sampler = sampler_of(lm.sampling({}, may_search=False))
    options: dict[str, Any] = {**sampler, "max_tokens": length, "seed": 0, "overflow": "drop"}
    example = (workload.valid or workload.rows.rows(0, 1)[0])[0]
    reading = lm.tokenizer.roles.reading
    text = prompt
    if text is None and example.denoiser != PAIR:
        ids = example.prompt if workload.objective.denoisers else example.ids
        text = lm.tokenizer.decode(ids[: min(16, lm.context // 2)])
    try:
        if text is None:
            return f"{lm.decode(example.prompt.tolist())}\n→ {lm.generate(example.prompt.tolist(), **options).text}"
        if GAP in text or (workload.objective_name == "span" and not workload.data.corpus.is_pair.all()):
            return lm.infill(text if GAP in text else f"{text} {GAP}", **options).text
        if prompt and reading and reading.chat:
            return f"{text}\n→ {lm.generate(lm.encode_chat([{'role': 'user', 'content': text}]), **options).text}"
        return text + lm.generate(text, special_tokens=bool(prompt), **options).text
    except TreadleError as error:  # no reason to end a run
        return f"[{error}]"


def generate_command(workload: Workload, model: str) -> str:
    """A command that prompts the result as it was trained, with a prompt from the data."""
    corpus = workload.data.corpus
    if corpus.is_pair.any():
        prompt = corpus.summary.prompt or "YOUR PROMPT"
        chat = ["--chat"] if corpus.summary.templated and not corpus.summary.bare_pairs else []
        longest = int(np.quantile((corpus.documents[:, LENGTH] - corpus.documents[:, PROMPT])[corpus.is_pair], 0.95))
        length = ["--max-tokens", str(2 ** longest.bit_length())] if longest > Sampling.max_tokens else []
        end_of_flags = ["--"] if prompt.startswith("-") else []
        return shlex.join(["treadle", "generate", model, *chat, *length, *end_of_flags, prompt])
    # The middle of the longest document is the least likely to be a title or a licence.
    document = int(corpus.documents[:, LENGTH].argmax())
    middle = corpus.documents[document, LENGTH] // 2
    ids = corpus.read(document, middle, min(1024, corpus.documents[document, LENGTH] - middle))
    sentence = re.search(
        r"(?<=[.?!]\s)[A-Z]\w*( \w+){2,4}", " ".join(printable(workload.tokenizer.decode(ids)).split())
    )
    opening = sentence[0] if sentence else "YOUR TEXT"
    if workload.objective_name == "span":
        return shlex.join(["treadle", "infill", model, f"{opening} {GAP}."])
    return shlex.join(["treadle", "generate", model, opening])
