"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from ..configs.errors import SetupError
from ..storage.addresses import is_bucket
from . import cache
from .display import out, print_reuse, print_stats, print_summary, printing, progress_bar, write_stats
from .estimates import Estimator, estimator_for, project_rest, report_dry_run
from .options import (
    SERVER_OPTION,
    ApiKey,
    DryRunFlag,
    Encoding,
    Input,
    Limit,
    MediaColumn,
    OnServer,
    Output,
    Pages,
    Server,
    Stats,
    check_stats_path,
    with_pool_flags,
)
from .orders import run_on_server
from .program import Program, console
from .search import embed, search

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
    per: Annotated[
        str, typer.Option(metavar="page|document", help="document gives each document one record.")
    ] = "page",
    every: Annotated[float | None, typer.Option(metavar="SECONDS", help="The length of a video's segments.")] = None,
    sample: Annotated[int | None, typer.Option(metavar="N", min=1, help="Ask about N random items.")] = None,
    truth: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Score against this column, or `folder` for each item's own.")
    ] = None,
    wide: Annotated[bool, typer.Option("--wide", help="One row an item, with columns for each question.")] = False,
    scores: Annotated[bool, typer.Option("--scores", help="The probability of every choice.")] = False,
    agree: Annotated[
        float | None,
        typer.Option(metavar="0.95", help="Use a probe or less detail, yet give this share of the model's answers."),
    ] = None,
    recall: Annotated[
        list[str] | None,
        typer.Option(metavar="CHOICE=0.9", help="With --agree: find this share of the model's answers of a choice."),
    ] = None,
    stats: Stats = None,
    limit: Limit = None,
    dry_run: DryRunFlag = False,
    server: Annotated[str | None, SERVER_OPTION] = None,
    api_key: ApiKey = None,
    on_server: OnServer = False,
    **settings: Any,
) -> None:
    """Turn pictures and some questions into a table or a gallery."""
    from ..data.questions import gather_questions, split_choices
    from ..data.sinks.text_tables import print_rows
    from ..data.sources.find import SourceOptions, split_arguments
    from ..jobs.agreement.guarantee import Guarantee, parse_recalls
    from ..jobs.ask import Ask
    from ..jobs.backends import backend_for
    from ..jobs.orders import AskOrder
    from ..storage.bucket_output import path_or_url

    names, texts = split_arguments(source, texts or [])
    check_stats_path(stats, *names, *filter(None, [output, questions]))
    form: dict[str, Any] = {"choices": None if choices is None else split_choices(choices), "max_tokens": max_tokens}
    asked = gather_questions([*texts, *filter(None, [questions])], system, **form)
    guarantee = Guarantee.of(agree, recalls := parse_recalls(recall or []), asked)
    table = None if output is None or output == "-" else path_or_url(output)
    options = SourceOptions(media_column, pages, encoding, per, every, sample)
    job = Ask(names, asked, table, options, wide, scores, guarantee, truth)
    estimator = estimator_for(job, settings)
    if dry_run:
        if server:
            raise SetupError("--dry-run does not go with --server: it measures this machine, and reads its caches")
        return report_dry_run(estimator, limit, stats)
    if on_server:
        form = {"questions": asked, "wide": wide, "scores": scores, "agree": agree, "recall": recalls, "truth": truth}
        form |= {"limit": limit, "model": settings["model"], "detail": settings["detail"]}
        order = AskOrder.checked(sources=names, output=output or "standard output", options=options, **form)
        return _conclude(run_on_server(order, settings, server, api_key), table, stats, "--max-tokens or max_tokens")
    printer = None if table else partial(print_rows, sys.stdout, output is not None)  # A bar would redirect it.
    with (
        progress_bar("uploading" if server else "starting workers") if table else printing() as show,
        backend_for(settings, server, api_key) as open_backend,
    ):
        result = job.run(open_backend, limit, show, printer)
    _conclude(result, table, stats, "--max-tokens or max_tokens", None if server or agree else estimator)


@app.command()
@with_pool_flags()
def convert(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Folders, files, archives or buckets.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FOLDER", help="A rerun goes on with it.")],
    to: Annotated[str, typer.Option(metavar="md|json|doctags", help="Markdown, docling's JSON or DocTags.")] = "md",
    pages: Pages = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The longest page.")] = None,
    encoding: Encoding = None,
    stats: Stats = None,
    server: Annotated[str | None, SERVER_OPTION] = None,
    api_key: ApiKey = None,
    on_server: OnServer = False,
    **settings: Any,
) -> None:
    """Turn each PDF, TIFF or picture into one text file."""
    from ..configs.settings import load_settings
    from ..data.doctags.page import DEFAULT_MODEL
    from ..data.sources.find import SourceOptions
    from ..jobs.backends import backend_for
    from ..jobs.convert import Conversion, convert
    from ..jobs.orders import ConvertOrder

    check_stats_path(stats, *sources, output)
    loaded, options = load_settings(**settings), SourceOptions(None, pages, encoding)
    model = loaded.model if "model" in loaded.model_fields_set else DEFAULT_MODEL
    flags = settings | {"model": model} | ({"config": None} if server else {})
    detail = loaded.detail if settings["detail"] else "high"  # A setting for photos would make pages illegible.
    if on_server:
        form = {"options": options, "model": model, "to": to, "max_tokens": max_tokens, "detail": detail}
        result = run_on_server(ConvertOrder.checked(sources=sources, output=output, **form), flags, server, api_key)
    else:
        with (
            progress_bar("uploading" if server else "reading pages") as show,
            backend_for(flags, server, api_key) as open_backend,
        ):
            result = convert(sources, output, open_backend, options, to, max_tokens, detail, show)
    assert isinstance(result, Conversion)
    progress = result.progress
    kept = f", {progress.kept} kept from before" if progress.kept else ""
    console.print(f"{_count(progress.answered, 'page')} read{kept} in {progress.seconds:.1f} s")
    for page in result.mended_pages:
        console.print(f"{page} was read to its end in a retry")
    print_reuse(progress, result.stats)
    console.print(f"{_count(len(result.files), 'file')} in {output}")
    if is_incomplete := bool(result.incomplete_pages or result.unwritten):
        pages_lost, documents_lost = len(result.incomplete_pages), len(result.unwritten)
        console.print(f"Incomplete pages: {pages_lost}. Documents not written: {documents_lost}.")
    write_stats(stats, result.stats)
    raise typer.Exit(int(is_incomplete))


app.command()(embed)
app.command()(search)


@app.command()
@with_pool_flags()
def run(
    input: Input, output: Output, stats: Stats = None, limit: Limit = None, dry_run: DryRunFlag = False, **settings: Any
) -> None:
    """Answer a batch file."""
    from ..jobs.backends import backend_for
    from ..jobs.batch import answer_batch

    check_stats_path(stats, input, output)
    estimator = estimator_for((input, output), settings)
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
    with contextlib.suppress(KeyboardInterrupt):
        from ..configs.settings import load_settings
        from ..server.app import serve

        serve(load_settings(host=host, port=port, api_key=api_key, state_dir=state_dir, **settings))


@app.command()
def submit(input: Input, output: Output, server: Server, api_key: ApiKey = None) -> None:
    """Run a batch file, with its local media, as a job on a server."""
    from ..jobs.backends import backend_for
    from ..jobs.batch import answer_batch

    with progress_bar("uploading") as show, backend_for({}, server, api_key) as open_backend:
        result = answer_batch(input, output, open_backend, None, show)
    _conclude(result, output, None, "max_tokens")


@app.command()
def scale(workers: Annotated[int, typer.Argument(metavar="N", min=1)], server: Server, api_key: ApiKey = None) -> None:
    """Set how many workers a server's pool has. Those that go finish their requests first."""
    from ..pipeline.backends.remote import Remote

    Remote(server, api_key).call("POST", "/scale", json={"workers": workers})
    console.print(f"Scaling to {workers}; `prefill-pool stats` shows how far it has come.")


@app.command()
def stats(
    server: Server, api_key: ApiKey = None, as_json: Annotated[bool, typer.Option("--json", help="As JSON.")] = False
) -> None:
    """Show a server's hit rates and workers."""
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
    from ..configs.settings import load_settings
    from ..workers.cluster.placement import device_fault, resolve_precisions
    from ..workers.cluster.ray_runtime import look_at_nodes

    nodes, failures = look_at_nodes((loaded := load_settings(**settings)).address)
    table = Table("node", "device", "cores", "has", "would use", box=None)
    for node, name in ((each, name) for each in nodes for name in each.devices):
        chosen = loaded.model_copy(update={"device": name, "encoder_device": None})
        precisions = resolve_precisions(nodes, chosen)
        used = device_fault(node, chosen, precisions) or node.device(name, precisions.encoder, None).precision
        cores = str(len(node.cpus)) if name == "CPU" else ""
        table.add_row(node.address, name, cores, ", ".join(node.devices[name]), used)
    for part in [table, *failures]:
        out.print(part)


@app.command()
@with_pool_flags("config", "revision", "device", "encoder_device", "weights", "precision")
def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")], **settings: Any
) -> None:
    """Check that a model computes rightly with these weights, on this machine."""
    from ..configs.settings import load_settings
    from ..data.sinks.text_tables import for_terminal
    from ..jobs.verify import verify

    has_failed = False
    for name, has_passed, finding in verify(load_settings(model=model, **settings)):
        print(f"{'ok' if has_passed else 'FAILED':6} {name}: {for_terminal(finding)}", flush=True)
        has_failed |= not has_passed
    raise typer.Exit(int(has_failed))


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
    if "evaluation" in result.stats:
        from ..data.sinks.text_tables import for_terminal
        from ..jobs import evaluation

        for line in evaluation.summary(result.stats["evaluation"]):
            console.print(for_terminal(line))
    write_stats(stats, result.stats)
    if result.progress.left and estimator:
        project_rest(estimator)
    elif result.progress.left and result.progress.seconds_left is not None:
        console.print(f"At this rate, cache hits included, they take {duration(result.progress.seconds_left)}.")
    raise typer.Exit(1 if result.progress.failed else 0)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
