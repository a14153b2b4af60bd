"""The verbs and their arguments."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from treadle import __version__
from treadle.cli.flags import add_flags
from treadle.errors import TreadleError, suggest
from treadle.settings.data import Reading
from treadle.settings.evaluation import Evaluation
from treadle.settings.loading import Loading
from treadle.settings.plotting import Plotting
from treadle.settings.sampling import Sampling
from treadle.settings.serving import Serving
from treadle.settings.training import TrainSettings

_MODEL = "Hugging Face id (NAME or NAME@REVISION) or folder, or a run's folder"
_DATA = "file, folder, glob or hf://datasets/OWNER/NAME; may be repeated"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Only what the user gave is passed on, so that a recipe can supply the rest.
        super().__init__(**options, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: .*?(--[\w-]+)", message):
            flags = re.findall(r"--[\w-]+", self.format_help())
            raise TreadleError(f"Unknown flag {unknown[1]}. {suggest(unknown[1], dict.fromkeys(flags))}")
        raise TreadleError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def parse_arguments(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    top = _Parser(prog="treadle", description="Train, adapt and sample transformer language models.")
    top.add_argument("--version", action="version", version=__version__)
    verbs = top.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, (text, add_arguments) in _VERBS.items():
        add_arguments(verbs.add_parser(name, help=text, description=text, usage="%(prog)s " + _USAGE[name]))
    if not arguments or arguments[0] not in _VERBS:
        top.parse_args(arguments or ["--help"])
    return arguments[0], vars(verbs.choices[arguments[0]].parse_intermixed_args(arguments[1:]))


def _train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", help="TOML file of settings, which flags override")
    add_flags(parser, TrainSettings, leave_out={"shape"})
    parser.add_argument(
        "--set",
        dest="assignments",
        action="append",
        metavar="SECTION.KEY=VALUE",
        help="any other setting; may be repeated",
    )


def _with_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print the result as JSON")
    add_flags(parser.add_argument_group("loading"), Loading)


def _generate(parser: argparse.ArgumentParser) -> None:
    _with_model(parser)
    parser.add_argument("prompt", nargs="?", help="text to continue; by default, or as -, standard input")
    parser.add_argument("--prompts", metavar="FILE", help="a prompt on each line, or a table of them")
    parser.add_argument(
        "--prompt",
        dest="template",
        metavar="COLUMN",
        help="with --prompts: a column, or a template such as 'summarize: {article}'; by default the run's own",
    )
    parser.add_argument("--interactive", action="store_true", help="answer one typed prompt after another")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the prompt into the model's chat template; by default only for --prompts, if the run's data was",
    )
    parser.add_argument("--system", metavar="TEXT", help="system message for --chat")
    add_flags(parser.add_argument_group("sampling"), Sampling)


def _infill(parser: argparse.ArgumentParser) -> None:
    _with_model(parser)
    parser.add_argument("text", help="text with one or more <gap>")
    add_flags(parser.add_argument_group("sampling, for each gap"), Sampling)


def _eval(parser: argparse.ArgumentParser) -> None:
    _with_model(parser)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--data", action="append", help=_DATA)
    what.add_argument("--tasks", metavar="NAMES", help="lm-evaluation-harness tasks, with commas between")
    parser.add_argument("--task-folder", metavar="FOLDER", help="take the tasks from the YAML files here")
    parser.add_argument("--shots", type=int, metavar="N", help="solved examples before each task's question")
    add_flags(parser, Evaluation)


def _prepare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=f"{_MODEL}; or a preset, which learns a tokenizer")
    parser.add_argument("--data", required=True, action="append", help=_DATA)
    parser.add_argument("--out", required=True, help="new folder, to give to --data later")
    add_flags(parser, Reading)


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=_MODEL)
    parser.add_argument("out", help="new folder for hf, new file for gguf")
    parser.add_argument("--format", choices=("hf", "gguf"), help="by default gguf if OUT ends in .gguf, else hf")
    add_flags(parser, Loading, leave_out={"device", "speculate", "cache_memory"})


def _plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    add_flags(parser, Plotting)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=_MODEL)
    add_flags(parser, Serving)
    add_flags(parser.add_argument_group("loading"), Loading)


_VERBS = {
    "train": ("pretrain or fine-tune a model, or resume a run", _train),
    "generate": ("continue a prompt", _generate),
    "infill": ("fill the gaps in a text", _infill),
    "eval": ("score a model on data or on benchmarks", _eval),
    "prepare": ("tokenise data ahead of time", _prepare),
    "export": ("write a model for transformers or llama.cpp", _export),
    "plot": ("draw the loss, or another metric, of several runs together", _plot),
    "check": ("test that a model's fast paths equal its slow ones", _with_model),
    "serve": ("serve OpenAI and Kobold clients, and a writing page", _serve),
}
_USAGE = {
    "train": "[RECIPE.toml] --model MODEL --data PATH --out DIR [options]",
    "generate": "MODEL [PROMPT] [options]",
    "infill": "MODEL TEXT [options]",
    "eval": "MODEL (--data PATH | --tasks NAMES) [options]",
    "prepare": "--model MODEL --data PATH --out DIR [options]",
    "export": "MODEL OUT [options]",
    "plot": "RUN... [options]",
    "check": "MODEL [options]",
    "serve": "MODEL [options]",
}
