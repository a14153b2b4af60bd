"""Run a chat template as transformers does, within limits. A template is a program that came with a download."""

import contextvars
import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.errors import TreadleError

MAX_SECONDS = 2  # of processor time, for one rendering
MAX_SIZE = 2**26  # characters or items in any one value
_WIDE_FIELD = re.compile(r"%(\(\w*\))?[-+ #.\d]{0,9}?(\d{7}|\*)|\{\w{0,99}:[^}]{0,9}(\d{7}|\{)")  # in a format string
_deadline = contextvars.ContextVar("deadline", default=float("inf"))


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        template = _compiled(source)
        _deadline.set(time.thread_time() + MAX_SECONDS)
        pieces = []
        size = 0
        for piece in template.generate(variables):
            pieces.append(piece)
            size += len(piece)
            _check(size)
        return "".join(pieces)
    except Exception as error:  # a template can fail in any way
        raise TreadleError(f"The model's chat template refused these messages: {error}") from None
    finally:
        _deadline.set(float("inf"))


def _check(size: float = 0) -> None:
    if size > MAX_SIZE:
        raise TreadleError(f"it makes a value of over {MAX_SIZE:,} characters.")
    if time.thread_time() > _deadline.get():
        raise TreadleError(f"it has run for over {MAX_SECONDS} seconds.")


def _checked(value: Any) -> Any:
    _check(_size(value))
    return value


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 1


def _check_call(name: str, arguments: list[Any]) -> None:
    """Refuse beforehand the calls whose results can be far larger than their arguments."""
    texts = [argument for argument in arguments if isinstance(argument, str)]
    if name in ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"):
        width = max((argument for argument in arguments if isinstance(argument, int)), default=0)
        _check(width * (1 + sum(text.count("\n") + text.count("\t") for text in texts)))
    elif name == "replace" and len(texts) == 3:
        _check(texts[0].count(texts[1]) * len(texts[2]))
    elif name == "join" and len(arguments) > 1:
        _check(_size(arguments[0]) * _size(arguments[1]))
    elif name in ("format", "format_map", "%") and texts and _WIDE_FIELD.search(texts[0]):
        _check(float("inf"))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_call(operator, [left])
        elif operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check(bits * 1024)  # arithmetic on long integers is slow well before they are large
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _check(count * _size(repeated) * (1 if isinstance(repeated, str | float) else 8))
        return _checked(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        owner = getattr(method, "__self__", None)
        _check_call(getattr(method, "__name__", ""), [owner, *arguments, *options.values()])
        return _checked(super().call(context, function, *arguments, **options))


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its own state first

    @functools.wraps(function)
    def limited(*arguments: Any, **options: Any) -> Any:
        _check_call(name, [*arguments[skipped:], *options.values()])
        return _checked(function(*arguments, **options))

    return limited


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TreadleError(message)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    filters: dict[str, Any] = {**sandbox.filters, "tojson": _to_json}
    sandbox.filters = {name: _limited_filter(name, function) for name, function in filters.items()}
    sandbox.filters |= {"_timed": _timed, "_checked": _checked}
    del sandbox.globals["lipsum"]
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    # {% generation %} is transformers' own tag for marking replies, which we find by other means.
    tree = sandbox.parse(re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", _as_condition, source))
    # Every loop looks at the clock, and every variable is measured, since `x ~ x` doubles it.
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = nodes.Filter(assignment.node, "_checked", [], [], None, None)
    tree.set_environment(sandbox).set_lineno(1)
    return sandbox.from_string(tree)


def _as_condition(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"
