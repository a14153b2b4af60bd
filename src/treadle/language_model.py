"""A loaded model: text in, text out."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.resize import with_context
from treadle.completion import Completion, Stream, finish
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.ops.devices import pick_device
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
    """Load a Hugging Face id or folder, or a run's folder. Options: device, precision, context, speculate."""
    settings = parse(Loading, {**options, "device": options.get("device") and str(options["device"])})
    device, checkpoint = pick_device(settings.device), open_checkpoint(model)
    if settings.speculate and (device.type != "cpu" or settings.precision == "int8"):
        raise TreadleError("'speculate' needs the CPU, and weights of more than 8 bits to draft for.")
    loaded = checkpoint.load(device, settings.precision, with_context(checkpoint.config, settings.context))
    return LanguageModel(loaded, checkpoint.tokenizer, settings.context, settings.speculate, checkpoint.family)


class LanguageModel:
    """Threads may share one: their requests are batched together."""

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer | None,
        context: int | None = None,
        speculate: bool | None = None,
        family: str | None = None,
    ) -> None:
        self._family = family
        self.model, self.config = model, model.config
        self.context = context or model.config.context
        self._tokenizer = tokenizer
        self.engine = Engine(model, speculate)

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
        if not all(isinstance(each, str) for each in texts):
            raise TreadleError(f"Expected text or a list of texts, not {text!r:.40}.")
        return [self.encode(each, special_tokens) for each in texts]

    def frame(self, ids: Sequence[int]) -> list[int]:
        """A text's own ids, with what `encode` puts round them."""
        return self.tokenizer.frame(ids, closed=self.config.arch == "encoder-decoder")

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], tools: Any = None, **options: Any) -> list[int]:
        """A prompt from {"role", "content"} messages, by the model's chat template, which also gets `options`."""
        ids = self._chat_template.prompt(conversation_of(messages, tools, options))
        return [*ids, self.tokenizer.roles.end] if self.config.arch == "encoder-decoder" else ids

    def sampling(self, options: Mapping[str, Any], may_search: bool = True) -> Sampling:
        """A call's options, checked. If they name no sampler setting, they get the model's own sampler.

        None means the default, and one stop string needs no list. `may_search` lets that sampler be a beam search.
        """
        given = {key: value for key, value in options.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        if given.keys().isdisjoint(SAMPLER_SETTINGS):
            tokenizer = self._tokenizer
            one_answer = self.config.arch == "encoder-decoder" or bool(tokenizer and tokenizer.roles.bare_pairs)
            may_search = may_search and not given.get("stop") and "logprobs" not in given and given.get("cache", True)
            given |= default_sampler(tokenizer.inherited.generation if tokenizer else {}, one_answer, may_search)
        return parse(Sampling, given)

    def checkpoint(self) -> Checkpoint:
        """The model as it is now, for export or training."""
        return Checkpoint.of(self.model, self._tokenizer, self._family)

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
        if (decoder_ids is None) == (self.config.arch == "encoder-decoder"):
            raise TreadleError("An encoder-decoder takes both ids and decoder_ids; other models take only ids.")
        given = {"ids": _as_list(ids), **({} if decoder_ids is None else {"decoder_ids": _as_list(decoder_ids)})}
        check_ids(self.config, **given)
        for name, each in given.items():
            if not 0 < len(each) <= self.context:
                raise TreadleError(f"'{name}' has {len(each)} tokens, and must have from 1 to {self.context}.")
        *source, target = given.values()
        if not 0 <= prefix <= len(target):
            raise TreadleError(f"'prefix' is {prefix}, and must be from 0 to {len(target)}.")
        return self.model.logits(uncached_hidden(self.model, target, prefix, source[0] if source else None)).float()

    @overload
    def generate(self, prompt: Prompt = "", **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any = "", **options: Any) -> Completion | list[Completion]:
        """Continue a prompt (text or ids), or each of a list of them. The options are those of `Sampling`."""
        settings = self.sampling(options)
        prompt = prompt if isinstance(prompt, str) else _as_list(prompt)
        many = not isinstance(prompt, str) and not (prompt and isinstance(prompt[0], int | np.integer))
        streams = [self._stream(each, settings) for each in (prompt if many else [prompt])]
        finish(streams)
        return [each.completion for each in streams] if many else streams[0].completion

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
        settings, parts = self.sampling({**_FILL_DEFAULTS, **options}, may_search=False), text.split(GAP)
        if len(parts) == 1:
            raise TreadleError(f"The text has no {GAP} to fill.")
        done: list[Completion] = []
        for gap in range(len(parts) - 1):
            finish([stream := self._stream_gap(parts, [each.tokens for each in done], settings, gap)])
            done.append(stream.completion)
            settings = replace(settings, seed=done[0].seed)
        whole = "".join(part + fill.text for part, fill in zip(parts, done, strict=False)) + parts[-1]
        return Infill(whole, [each.text.strip(" ") for each in done], done[0].seed, done[0].sampler)

    def _stream_gap(self, parts: list[str], filled: list[list[int]], settings: Sampling, choice: int) -> Stream:
        """The next gap between `parts`, after those that are `filled`."""
        tokenizer, sentinels = self.tokenizer, self.tokenizer.sentinels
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
        ids = self.encode(prompt, settings.special_tokens) if isinstance(prompt, str) else _as_list(prompt)
        if tokenizer := self._tokenizer:
            head, tags = len(ids) - len(tokenizer.without_opening(ids)), tokenizer.roles.tags
            is_tagged = any(token in tags.values() for token in ids[head : head + 1])
            if (mode := self._mode(settings, "S")) and not is_tagged:
                ids.insert(head, tags[mode])
                is_tagged = True
            ids = ids or [tokenizer.roles.start]
            settings = replace(settings, pinned=max(settings.pinned, head + is_tagged))
        begun = self._decoder_start()
        return self._begin(ids, begun, begun or ids, settings, choice=choice)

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
        return Stream(self.engine, request, TextStream(tokenizer, follows, settings.stop) if tokenizer else None)

    def _decoder_start(self) -> list[int]:
        start = self._tokenizer.roles.start if self._tokenizer else 0
        return [start] if self.config.arch == "encoder-decoder" else []

    def _mode(self, settings: Sampling, *fitting: str) -> str | None:
        tags = self.tokenizer.roles.tags
        if settings.mode is None:
            return next((mode for mode in fitting if mode in tags), None)
        if settings.mode != "none" and settings.mode not in tags:
            raise TreadleError(f"This model has no tag for mode {settings.mode}. It has: {', '.join(tags) or 'none'}.")
        return None if settings.mode == "none" else settings.mode


def _as_list(ids: Any) -> list[Any]:
    try:
        return list(ids.tolist() if hasattr(ids, "tolist") else ids)
    except TypeError:
        raise TreadleError(f"Expected text or a list of token ids, not {ids!r:.40}.") from None
