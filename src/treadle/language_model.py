"""A loaded model: text in, text out."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from treadle import scoring
from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.resize import with_context
from treadle.completion import Completion, Stream, finish
from treadle.data.objectives import PAIR, Example
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.runtime.devices import pick_device
from treadle.sampling import Engine, Request
from treadle.sampling.defaults import default_sampler
from treadle.sampling.request import check_ids
from treadle.sampling.stepper import uncached_hidden
from treadle.settings.fields import parse
from treadle.settings.loading import Loading
from treadle.settings.sampling import SAMPLER_SETTINGS, Sampling
from treadle.text import Tokenizer
from treadle.text.chat import ChatTemplate
from treadle.text.messages import conversation_of
from treadle.text.stream import TextStream

Prompt = str | Sequence[int]
GAP = "<gap>"
_FILL_DEFAULTS = {"max_tokens": 32, "min_tokens": 1}
_DENOISING = ("span", "ul2", "ul2r")


@dataclass(frozen=True)
class Infill:
    text: str  # the whole text, with its gaps filled
    fills: list[str]
    seed: int
    sampler: dict[str, Any]

    def __str__(self) -> str:
        return self.text


def load(model: str | os.PathLike[str], **options: Any) -> "LanguageModel":
    """Load a Hugging Face id or folder, or a run's folder. The options are those of `Loading`."""
    settings = parse(Loading, {**options, "device": options.get("device") and str(options["device"])})
    device = pick_device(settings.device)
    checkpoint = open_checkpoint(model)
    if settings.speculate and device.type != "cpu":
        raise TreadleError("'speculate' needs the CPU.")
    loaded = checkpoint.load(device, settings.precision, with_context(checkpoint.config, settings.context))
    return LanguageModel(
        loaded,
        checkpoint.tokenizer,
        settings.context,
        settings.speculate,
        checkpoint.family,
        False,
        settings.cache_bytes,
    )


class LanguageModel:
    """Threads may share one: their requests are batched together."""

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer | None,
        context: int | None = None,
        speculate: bool | None = None,
        family: str | None = None,
        shared: bool = True,
        cache_bytes: int | None = None,
    ) -> None:
        """`shared` says that the caller keeps hold of `model`, and may change it."""
        self._family = family
        self.config = model.config
        self.context = context or model.config.context
        self._tokenizer = tokenizer
        self.engine = Engine(model, speculate, cache_bytes)
        if shared:
            self.engine.watch_model()

    @property
    def model(self) -> Transformer:
        """The `torch.nn.Module` itself. Hooks on it, and changes to its weights, take effect in every later call."""
        self.engine.watch_model()
        return self.engine.model

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TreadleError("This model has no tokenizer.json or spiece.model, so it takes only token ids.")
        return self._tokenizer

    @overload
    def encode(self, text: str, special_tokens: bool = True) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, text: Sequence[str], special_tokens: bool = True) -> list[list[int]]: ...

    def encode(self, text: Any, special_tokens: bool = True) -> Any:
        """The ids of a prompt: with BOS where the tokenizer uses one, and with the end token for an encoder.

        The spelling of a special token is that token, unless `special_tokens` is off. A list gives a list.
        """
        if isinstance(text, str):
            return self.frame(self.tokenizer.encode(text, special_tokens))
        texts = _as_list(text)
        if not all(isinstance(text, str) for text in texts):
            raise TreadleError(f"Expected text or a list of texts, not {text!r:.40}.")
        return [self.encode(text, special_tokens) for text in texts]

    def frame(self, ids: Sequence[int]) -> list[int]:
        """A text's own ids, with what `encode` puts round them."""
        return self.tokenizer.frame(ids, closed=self.config.has_encoder)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], tools: Any = None, **options: Any) -> list[int]:
        """A prompt from {"role", "content"} messages, by the model's chat template, which also gets `options`."""
        ids = self._chat_template.prompt(conversation_of(messages, tools, options))
        return [*ids, self.tokenizer.roles.end] if self.config.has_encoder else ids

    def sampling(self, options: Mapping[str, Any], may_search: bool = True) -> Sampling:
        """A call's options, checked. If they name no sampler setting, they get the model's own sampler.

        None means the default, and one stop string needs no list. `may_search` lets that sampler be a beam search.
        """
        given = {key: value for key, value in options.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        if given.keys().isdisjoint(SAMPLER_SETTINGS):
            tokenizer = self._tokenizer
            one_answer = self.config.has_encoder or bool(tokenizer and tokenizer.roles.bare_pairs)
            may_search = may_search and not given.get("stop") and "logprobs" not in given and given.get("cache", True)
            given |= default_sampler(tokenizer.inherited.generation if tokenizer else {}, one_answer, may_search)
        return parse(Sampling, given)

    def checkpoint(self) -> Checkpoint:
        """The model as it is now, for export or training."""
        return Checkpoint.of(self.engine.model, self._tokenizer, self._family)

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def decode(self, ids: Sequence[int]) -> str:
        ids = _as_list(ids)
        check_ids(self.config, ids=ids)
        return self.tokenizer.decode(ids)

    @torch.no_grad()
    def logits(self, ids: Sequence[int], decoder_ids: Sequence[int] | None = None, prefix: int = 0) -> Tensor:
        """[tokens, vocabulary], for `ids` or, in an encoder-decoder, for `decoder_ids`."""
        if (decoder_ids is None) == (self.config.has_encoder):
            raise TreadleError("An encoder-decoder takes both ids and decoder_ids; other models take only ids.")
        given = {"ids": _as_list(ids), **({} if decoder_ids is None else {"decoder_ids": _as_list(decoder_ids)})}
        check_ids(self.config, **given)
        for name, tokens in given.items():
            if not 0 < len(tokens) <= self.context:
                raise TreadleError(f"'{name}' has {len(tokens)} tokens, and must have from 1 to {self.context}.")
        *source, target = given.values()
        if not 0 <= prefix <= len(target):
            raise TreadleError(f"'prefix' is {prefix}, and must be from 0 to {len(target)}.")
        model = self.engine.model
        return model.logits(uncached_hidden(model, target, prefix, source[0] if source else None)).float()

    def score(self, texts: Any, responses: Any = None, *, special_tokens: bool = True) -> Any:
        """For each text, the log-probability of each of its tokens. With `responses`, those of each response's tokens.

        A text is a string or token ids. A list of them gives a list of tensors, and a single one gives a tensor.
        """
        prompts, many = _one_or_many(texts)
        if responses is None:
            ids = (self._ids("texts", text, special_tokens) for text in prompts)
            examples = [self._text_examples(self.tokenizer.without_opening(tokens)) for tokens in ids]
        else:
            answers, many_answers = _one_or_many(responses)
            if (len(answers), many_answers) != (len(prompts), many):
                raise TreadleError(
                    f"There are {len(prompts)} prompts and {len(answers)} responses. Give a list of each."
                )
            pairs = enumerate(zip(prompts, answers, strict=True))
            examples = [self._pair_examples(index, *pair, special_tokens) for index, pair in pairs]
        results = scoring.log_probs(self.engine.model, examples)
        return results if many else results[0]

    def hidden_states(self, texts: Any, layer: int = -1, *, special_tokens: bool = True) -> Any:
        """For each text, [tokens, width], with a row for each id of `encode`. An encoder-decoder gives its encoder's.

        `layer` counts as in transformers: 0 is the embeddings, n the output of n blocks, and -1 the last, normed.
        """
        blocks = self.config.encoder_layers or self.config.layers
        if not isinstance(layer, int) or not -blocks - 1 <= layer <= blocks:
            raise TreadleError(f"'layer' is {layer!r}, and must be from {-blocks - 1} to {blocks}.")
        prompts, many = _one_or_many(texts)
        ids = [
            self.encode(text, special_tokens) if isinstance(text, str) else self._ids("texts", text) for text in prompts
        ]
        for index, tokens in enumerate(ids):
            self._require_room(f"Text {index}", len(tokens))
        results = scoring.hidden_states(self.engine.model, ids, layer % (blocks + 1))
        return results if many else results[0]

    @overload
    def generate(self, prompt: Prompt = "", **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any = "", **options: Any) -> Completion | list[Completion]:
        """Continue a prompt (text or ids), or each of a list of them. The options are those of `Sampling`."""
        settings = self.sampling(options)
        prompts, many = _one_or_many(prompt)
        streams = [self._stream(prompt, settings) for prompt in prompts]
        finish(streams)
        return [stream.completion for stream in streams] if many else streams[0].completion

    def stream(self, prompt: Prompt = "", *, suffix: str | None = None, choice: int = 0, **options: Any) -> Stream:
        """Pieces of text as they come. Joined, they are what `generate` gives.

        With a `suffix`, they fill the gap before it. Each `choice` is a different sample under one seed.
        """
        if suffix is None:
            return self._stream(prompt, self.sampling(options), choice)
        if not isinstance(prompt, str):
            raise TreadleError("With a 'suffix', the prompt must be text.")
        return self._stream_gap(
            [prompt, suffix], [], self.sampling({**_FILL_DEFAULTS, **options}, may_search=False), choice
        )

    @property
    def can_infill(self) -> bool:
        return self.tokenizer.roles.objective in _DENOISING and bool(self.tokenizer.sentinels)

    def infill(self, text: str, **options: Any) -> Infill:
        """Fill each <gap>. `max_tokens`, `min_tokens` and `stop` apply to each fill."""
        settings = self.sampling({**_FILL_DEFAULTS, **options}, may_search=False)
        parts = text.split(GAP)
        if len(parts) == 1:
            raise TreadleError(f"The text has no {GAP} to fill.")
        done: list[Completion] = []
        for gap in range(len(parts) - 1):
            finish([stream := self._stream_gap(parts, [fill.tokens for fill in done], settings, gap)])
            done.append(stream.completion)
            settings = replace(settings, seed=done[0].seed)
        whole = "".join(part + fill.text for part, fill in zip(parts, done, strict=False)) + parts[-1]
        return Infill(whole, [fill.text.strip(" ") for fill in done], done[0].seed, done[0].sampler)

    def _stream_gap(self, parts: list[str], filled: list[list[int]], settings: Sampling, choice: int) -> Stream:
        """The next gap between `parts`, after those that are `filled`."""
        tokenizer = self.tokenizer
        sentinels = self.tokenizer.sentinels
        if not self.can_infill:
            raise TreadleError("This model was not trained to fill gaps. Use a T5, or train it with --objective ul2r.")
        if len(parts) - 1 > len(sentinels):
            raise TreadleError(f"The text has {len(parts) - 1} gaps, and this model fills at most {len(sentinels)}.")

        def joined(pieces: list[list[int]]) -> list[int]:
            return [token for ids, mark in zip(pieces, sentinels, strict=False) for token in (*ids, mark)]

        # A space belongs to the word after it, so the one before a gap is the fill's to write.
        kept = [tokenizer.encode(part.removesuffix(" ")) for part in parts[:-1]]
        body = joined(kept) + tokenizer.encode(parts[-1])
        prompt = tokenizer.frame(body, self._mode(settings, "R", "X"), closed=True)
        begun = self._decoder_start() + joined([[], *filled])
        stream = self._begin(prompt, begun, kept[len(filled)], settings, sentinels, choice)
        if stream.text:  # and so is not written twice
            stream.text.trims_start = parts[len(filled)][-1:].isspace() or not (filled or parts[0])
        return stream

    def _stream(self, prompt: Prompt, settings: Sampling, choice: int = 0) -> Stream:
        ids, framing = self._prompt_ids(prompt, settings)
        settings = replace(settings, pinned=max(settings.pinned, framing))
        begun = self._decoder_start()
        return self._begin(ids, begun, begun or ids, settings, choice=choice)

    def _prompt_ids(self, prompt: Prompt, settings: Sampling) -> tuple[list[int], int]:
        """A prompt as the model reads it, and how many of its first ids are BOS and UL2's mode tag."""
        ids = self.encode(prompt, settings.special_tokens) if isinstance(prompt, str) else _as_list(prompt)
        tokenizer = self._tokenizer
        if tokenizer is None:
            return ids, 0
        opening = len(ids) - len(tokenizer.without_opening(ids))
        tags = tokenizer.roles.tags
        is_tagged = any(token in tags.values() for token in ids[opening : opening + 1])
        if (mode := self._mode(settings, "S")) and not is_tagged:
            ids.insert(opening, tags[mode])
            is_tagged = True
        return ids or [tokenizer.roles.start], opening + is_tagged

    def _ids(self, name: str, text: Prompt, special_tokens: bool = True) -> list[int]:
        """A text's own ids, with nothing round them."""
        ids = self.tokenizer.encode(text, special_tokens) if isinstance(text, str) else _as_list(text)
        check_ids(self.config, **{name: ids})
        return ids

    def _text_examples(self, ids: list[int]) -> list[Example]:
        """As `evaluate` scores a document: from the start token on, in windows of the context that do not overlap."""
        read = np.array([self.tokenizer.roles.start, *ids])
        source = np.array(self._prompt_ids("", Sampling())[0]) if self.config.has_encoder else None
        windows = (read[start : start + self.context + 1] for start in range(0, len(ids), self.context))
        return [Example(source, window[:-1], 0, np.arange(len(window) - 1), window[1:], PAIR) for window in windows]

    def _pair_examples(self, index: int, prompt: Prompt, response: Prompt, special_tokens: bool) -> list[Example]:
        """The response after the prompt, as `generate` would have had to write it. An empty one has no example."""
        ids, _ = self._prompt_ids(prompt, Sampling(special_tokens=special_tokens))
        check_ids(self.config, prompts=ids)
        # A SentencePiece tokenizer puts a space before any text, so the response's own must not be added to it.
        if isinstance(response, str) and self.tokenizer.adds_space:
            response = response.removeprefix(" ")
        targets = np.array(self._ids("responses", response, special_tokens), np.int64)
        source = np.array(ids) if self.config.has_encoder else None
        before = self._decoder_start() or ids
        self._require_room(f"Pair {index}", max(len(ids), len(before) + len(targets) - 1))
        if not ids:
            raise TreadleError(f"Prompt {index} has no tokens.")
        prefix = len(ids) if self.config.arch == "prefix" else 0
        scored = np.arange(len(targets)) + len(before) - 1
        example = Example(source, np.concatenate([before, targets[:-1]]), prefix, scored, targets, PAIR)
        return [example] if len(targets) else []

    def _require_room(self, what: str, tokens: int) -> None:
        if tokens > self.context:
            raise TreadleError(
                f"{what} has {tokens} tokens, and the context is {self.context}. Shorten it, or raise `context`."
            )

    def _begin(
        self,
        prompt: list[int],
        begun: list[int],
        follows: list[int],
        settings: Sampling,
        more_stops: Sequence[int] = (),
        choice: int = 0,
    ) -> Stream:
        tokenizer = self.tokenizer if settings.stop else self._tokenizer
        stops = (*(tokenizer.roles.stops if tokenizer else ()), *more_stops)
        breakers = tokenizer.tokens_containing(settings.dry_breakers) if tokenizer and settings.dry_multiplier else ()
        request = Request(self.config, self.context, settings, prompt, begun, stops, breakers, choice)
        self.engine.require_room(request)
        return Stream(self.engine, request, TextStream(tokenizer, follows, settings.stop) if tokenizer else None)

    def _decoder_start(self) -> list[int]:
        start = self._tokenizer.roles.start if self._tokenizer else 0
        return [start] if self.config.has_encoder else []

    def _mode(self, settings: Sampling, *fitting: str) -> str | None:
        tags = self.tokenizer.roles.tags
        if settings.mode is None:
            return next((mode for mode in fitting if mode in tags), None)
        if settings.mode != "none" and settings.mode not in tags:
            raise TreadleError(f"This model has no tag for mode {settings.mode}. It has: {', '.join(tags) or 'none'}.")
        return None if settings.mode == "none" else settings.mode


def _one_or_many(given: Any) -> tuple[list[Any], bool]:
    """A list of texts, each a string or token ids; and whether it was a list of them that was given."""
    if isinstance(given, str):
        return [given], False
    items = _as_list(given)
    return ([items], False) if items and isinstance(items[0], int | np.integer) else (items, True)


def _as_list(ids: Any) -> list[Any]:
    try:
        return list(ids.tolist() if hasattr(ids, "tolist") else ids)
    except TypeError:
        raise TreadleError(f"Expected text or a list of token ids, not {ids!r:.40}.") from None
