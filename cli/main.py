"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..configs.errors import SetupError
from ..storage.addresses import is_bucket
from . import cache
from .convert import convert
from .display import console, print_stats, print_summary, printing, progress_bar, user_errors, write_stats
from .estimates import Estimator, estimate_ask, estimate_batch, project_rest, report_dry_run
from .options import (
    SERVER_OPTION,
    ApiKey,
    DryRunFlag,
    Encoding,
    Input,
    Limit,
    MediaColumn,
    Output,
    Pages,
    Server,
    Stats,
    check_stats_path,
    with_pool_flags,
)
from .program import Program

if TYPE_CHECKING:
    from ..api import Result

app = Program(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("prefill-pool", version("prefill-pool"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Ask a vision-language model many questions about many pictures, and encode each picture once."""


@app.command()
@with_pool_flags()
def ask(
    source: Annotated[str, typer.Argument(metavar="SOURCE...", help="Folders, files, archives, buckets or manifests.")],
    texts: Annotated[list[str] | None, typer.Argument(metavar="QUESTION", help="A manifest fills {column}.")] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT.csv", help="Or .parquet, .jsonl, .html or -. Without it, print."),
    ] = None,
    choices: Annotated[str | None, typer.Option(metavar="A,B,C", help="The only answers allowed.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The longest free answer.")] = None,
    questions: Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Each with its name and form.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for every question.")] = None,
    media_column: MediaColumn = None,
    encoding: Encoding = None,
    pages: Pages = None,
    wide: Annotated[bool, typer.Option("--wide", help="One row an item, with columns for each question.")] = False,
    scores: Annotated[bool, typer.Option("--scores", help="The probability of every choice.")] = False,
    agree: Annotated[
        float | None,
        typer.Option(metavar="0.95", help="Use less detail, yet give this share of full detail's answers."),
    ] = None,
    stats: Stats = None,
    limit: Limit = None,
    dry_run: DryRunFlag = False,
    server: Annotated[str | None, SERVER_OPTION] = None,
    api_key: ApiKey = None,
    **settings: Any,
) -> None:
    """Turn pictures and some questions into a table or a gallery."""
    with user_errors():
        from ..data.questions import gather_questions, split_choices
        from ..data.sinks.printer import print_rows
        from ..data.sources.find import SourceOptions, split_arguments
        from ..jobs.agreement.rounds import check_agree
        from ..jobs.ask import Ask
        from ..jobs.backends import backend_for
        from ..storage.bucket_output import path_or_url

        names, texts = split_arguments(source, texts or [])
        check_stats_path(stats, *names, *filter(None, [output, questions]))
        form = {"choices": None if choices is None else split_choices(choices), "max_tokens": max_tokens}
        asked = gather_questions([*texts, *filter(None, [questions])], system, **form)
        if agree is not None:
            check_agree(agree, settings["detail"])
        table = None if output is None or output == "-" else path_or_url(output)
        job = Ask(names, asked, table, SourceOptions(media_column, pages, encoding), wide, scores, agree)
        estimator = partial(estimate_ask, job, settings)
        if dry_run:
            if server:
                raise SetupError("--dry-run does not go with --server: it measures this machine, and reads its caches")
            if agree:
                console.print("This is the job at full detail. What --agree saves of it depends on the answers.")
            return report_dry_run(estimator, limit, stats)
        printer = None if table else partial(print_rows, sys.stdout, output is not None)  # A bar would redirect it.
        with (
            progress_bar("uploading" if server else "starting workers") if table else printing() as show,
            backend_for(settings, server, api_key) as open_backend,
        ):
            result = job.run(open_backend, limit, show, printer)
        _conclude(result, table, stats, "--max-tokens or max_tokens", None if server or agree else estimator)


app.command()(convert)


@app.command()
@with_pool_flags()
def run(
    input: Input, output: Output, stats: Stats = None, limit: Limit = None, dry_run: DryRunFlag = False, **settings: Any
) -> None:
    """Answer a batch file."""
    with user_errors():
        from ..jobs.backends import backend_for
        from ..jobs.batch import answer_batch

        check_stats_path(stats, input, output)
        estimator = partial(estimate_batch, input, output, settings)
        if dry_run:
            return report_dry_run(estimator, limit, stats)
        with progress_bar("starting workers") as show, backend_for(settings) as open_backend:
            result = answer_batch(input, output, open_backend, limit, show)
        is_pipe = not (is_bucket(input) or Path(input).is_file())  # It is spent.
        _conclude(result, output, stats, "max_tokens", None if is_pipe else estimator)


@app.command()
@with_pool_flags()
def serve(
    host: Annotated[str | None, typer.Option(metavar="H", help="Any but loopback needs an API key.")] = None,
    port: Annotated[int | None, typer.Option(metavar="P")] = None,
    api_key: ApiKey = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Where files and batches are kept.")] = None,
    **settings: Any,
) -> None:
    """Keep a warm pool, and serve OpenAI's routes and the stats."""
    with user_errors(), contextlib.suppress(KeyboardInterrupt):
        from ..configs.settings import load_settings
        from ..server.app import serve

        serve(load_settings(host=host, port=port, api_key=api_key, state_dir=state_dir, **settings))


@app.command()
def submit(input: Input, output: Output, server: Server, api_key: ApiKey = None) -> None:
    """Run a batch file, with its local media, as a job on a server."""
    with user_errors():
        from ..jobs.backends import backend_for
        from ..jobs.batch import answer_batch

        with progress_bar("uploading") as show, backend_for({}, server, api_key) as open_backend:
            result = answer_batch(input, output, open_backend, None, show)
        _conclude(result, output, None, "max_tokens")


@app.command()
def scale(workers: Annotated[int, typer.Argument(metavar="N", min=1)], server: Server, api_key: ApiKey = None) -> None:
    """Set how many workers a server's pool has. Those that go finish their requests first."""
    with user_errors():
        from ..pipeline.backends.remote import Remote

        Remote(server, api_key).call("POST", "/scale", json={"workers": workers})
        console.print(f"Scaling to {workers}; `prefill-pool stats` shows how far it has come.")


@app.command()
def stats(
    server: Server, api_key: ApiKey = None, as_json: Annotated[bool, typer.Option("--json", help="As JSON.")] = False
) -> None:
    """Show a server's hit rates and workers."""
    with user_errors():
        from ..pipeline.backends.remote import Remote

        document = Remote(server, api_key).call("GET", "/stats")
        if as_json:
            print(json.dumps(document, indent=2))
        else:
            print_stats(document)


@app.command()
@with_pool_flags("config", "address", "precision")
def devices(**settings: Any) -> None:
    """List each node's devices, and the precision a pool would use."""
    with user_errors():
        from ..configs.settings import load_settings
        from .devices import print_devices

        print_devices(load_settings(**settings))


def _conclude(
    result: "Result",
    output: Path | str | None,
    stats: Path | None,
    token_limit: str,
    estimator: Estimator | None = None,
) -> None:
    from ..pipeline.progress import duration

    print_summary(result.progress, result.stats, output, token_limit)
    if "agreement" in result.stats:
        from ..jobs.agreement.report import summary

        for sentence in summary(result.stats["agreement"]):
            console.print(sentence)
    write_stats(stats, result.stats)
    if result.progress.left and estimator:
        project_rest(estimator)
    elif result.progress.left and result.progress.seconds_left is not None:
        console.print(f"At this rate, cache hits included, they take {duration(result.progress.seconds_left)}.")
    raise typer.Exit(1 if result.progress.failed else 0)
