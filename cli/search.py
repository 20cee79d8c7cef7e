"""The commands of the embedding model."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..configs.errors import SetupError
from .display import progress_bar, write_stats
from .options import (
    SERVER_OPTION,
    ApiKey,
    Encoding,
    MediaColumn,
    OnServer,
    Pages,
    Stats,
    check_stats_path,
    with_pool_flags,
)
from .orders import run_on_server
from .program import console

if TYPE_CHECKING:
    from ..pipeline.progress import Result


@with_pool_flags()
def embed(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Any source of `ask`.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT.parquet", help="Or .jsonl or .csv.")],
    media_column: MediaColumn = None,
    encoding: Encoding = None,
    pages: Pages = None,
    stats: Stats = None,
    server: Annotated[str | None, SERVER_OPTION] = None,
    api_key: ApiKey = None,
    on_server: OnServer = False,
    **flags: Any,
) -> None:
    """Give each picture a vector, for search and clustering."""
    from ..data.sources.find import SourceOptions
    from ..jobs.backends import backend_for
    from ..jobs.embed import VectorJob
    from ..jobs.orders import EmbedOrder
    from ..storage.bucket_output import path_or_url

    check_stats_path(stats, *sources, output)
    options = SourceOptions(media_column, pages, encoding)
    if on_server:
        order = EmbedOrder.checked(sources=sources, output=output, options=options, model=flags["model"])
        return _conclude(run_on_server(order, flags, server, api_key), output, stats)
    with progress_bar("starting", "items") as show, backend_for(flags, server, api_key) as open_backend:
        result = VectorJob(sources, open_backend, path_or_url(output), options, show).embed()
    _conclude(result, output, stats)


@with_pool_flags()
def search(
    source: Annotated[str, typer.Argument(metavar="SOURCE...", help="Any source of `ask`.")],
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]", help="What the pictures should show.")] = None,
    like: Annotated[str | None, typer.Option(metavar="PICTURE", help="Search by a picture, and not a text.")] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows to give.")] = 20,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT.html", help="Or .csv, .parquet, .jsonl or -. Without it, print."),
    ] = None,
    media_column: MediaColumn = None,
    encoding: Encoding = None,
    pages: Pages = None,
    stats: Stats = None,
    server: Annotated[str | None, SERVER_OPTION] = None,
    api_key: ApiKey = None,
    **flags: Any,
) -> None:
    """Rank pictures by how well they fit a text, or another picture."""
    from ..data.sinks.text_tables import print_rows
    from ..data.sources.find import SourceOptions, split_arguments
    from ..jobs.backends import backend_for
    from ..jobs.embed import VectorJob
    from ..storage.bucket_output import path_or_url

    names, texts = split_arguments(source, texts or [])
    if not like and not texts and len(names) > 1:  # A search for "cats" may meet a folder of that name.
        texts = [names.pop()]
    if len(texts) > 1:
        raise SetupError(f"there is no folder or file {texts[0]}. If that begins the text, put all of it in quotes")
    check_stats_path(stats, *names, *filter(None, [output, like]))
    table = None if output is None or output == "-" else path_or_url(output)
    printer = None if table else partial(print_rows, sys.stdout, output is not None)  # A bar would redirect it.
    with progress_bar("starting", "items") as show, backend_for(flags, server, api_key) as open_backend:
        job = VectorJob(names, open_backend, table, SourceOptions(media_column, pages, encoding), show, printer)
        result = job.search(texts[0] if texts else None, like, top)
    _conclude(result, table, stats)


def _conclude(result: "Result", output: Path | str | None, stats: Path | None) -> None:
    progress, place = result.progress, f": {output}" if output else ""
    counts = f"{progress.answered} read, {progress.kept} unchanged, {progress.failed} failed"
    console.print(f"{counts} in {progress.seconds:.1f} s{place}")
    if progress.first_error:
        console.print(f"The first failure: {progress.first_error}")
    write_stats(stats, result.stats)
    raise typer.Exit(int(progress.failed > 0))
