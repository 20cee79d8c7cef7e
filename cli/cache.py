"""The `cache` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from rich.table import Column, Table

from .display import out, print_reuse, progress_bar, write_stats
from .options import SERVER_OPTION, ApiKey, Encoding, MediaColumn, Pages, Stats, check_stats_path, with_pool_flags
from .program import Program, console

if TYPE_CHECKING:
    from ..configs.settings import Settings
    from ..pipeline.progress import Result

app = Program(no_args_is_help=True, help="Warm, look into, export or clear a cache: by default, the one of `ask`.")

_PLACES = ("config", "redis", "cache_dir")


@app.command()
@with_pool_flags(*_PLACES)
def info(**flags: Any) -> None:
    """Count entries and bytes, by model and kind."""
    from ..cache.inventory import holdings, named_tiers
    from ..cache.vectors import index_files

    for place, tier in named_tiers(settings := _settings(flags)):
        held = holdings(tier) if tier else []
        print(f"{place}: {decimal(sum(row.size_bytes for row in held)) if held else 'empty'}")
        numbers = (Column(name, justify="right") for name in ("entries", "bytes"))
        table = Table(Column("model", overflow="fold"), "kind", *numbers, box=None)
        for row in held:
            table.add_row(row.model, row.kind, f"{row.entries:,}", f"{row.size_bytes:,}")
        if held:
            out.print(table)
    for file in index_files(settings.cache_dir)[:1] if settings.cache_dir else ():
        print(f"{file}: {decimal(file.stat().st_size)} of vectors, for search and probes")


@app.command()
@with_pool_flags(*_PLACES)
def clear(**flags: Any) -> None:
    """Delete prefill-pool's entries, and nothing else."""
    from ..cache.inventory import clear, named_tiers
    from ..cache.vectors import index_files

    for place, tier in named_tiers(settings := _settings(flags)):
        print(f"{place}: freed {decimal(clear(tier) if tier else 0)}")
    for file in index_files(settings.cache_dir) if settings.cache_dir else ():
        print(f"{file}: freed {decimal(file.stat().st_size)}")
        file.unlink()


@app.command()
@with_pool_flags()
def warm(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Any source of `ask`.")],
    media_column: MediaColumn = None,
    encoding: Encoding = None,
    pages: Pages = None,
    stats: Stats = None,
    server: Annotated[str | None, SERVER_OPTION] = None,
    api_key: ApiKey = None,
    **flags: Any,
) -> None:
    """Encode what the cache lacks, so that later questions need not."""
    from ..data.sources.find import SourceOptions
    from ..jobs.backends import backend_for
    from ..jobs.warm import warm

    check_stats_path(stats, *sources)
    with progress_bar("starting", "items") as show, backend_for(flags, server, api_key) as open_backend:
        result, verdicts = warm(sources, SourceOptions(media_column, pages, encoding), open_backend, show)
    _conclude(result, "read", "", stats)
    for verdict in verdicts:
        console.print(verdict.text)
    raise typer.Exit(int(result.progress.failed > 0 or not all(verdict.is_warm for verdict in verdicts)))


@app.command()
@with_pool_flags()
def export(
    paths: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Any source of `ask`.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.safetensors", help="Or a folder, for shards.")
    ],
    shard_size: Annotated[str | None, typer.Option(metavar="1GB", help="The most that a shard holds.")] = None,
    media_column: MediaColumn = None,
    encoding: Encoding = None,
    pages: Pages = None,
    stats: Stats = None,
    **flags: Any,
) -> None:
    """Write files' embeddings for transformers. What the cache lacks is encoded."""
    from ..data.sources.find import SourceOptions
    from ..jobs.backends import backend_for
    from ..jobs.export import ExportTarget, export

    check_stats_path(stats, *paths, output)
    target = ExportTarget.checked(output, shard_size)
    with progress_bar("starting", "items") as show, backend_for(flags) as open_backend:
        result = export(paths, SourceOptions(media_column, pages, encoding), target, open_backend, show)
    _conclude(result, "exported", f": {output}", stats)
    raise typer.Exit(int(result.progress.failed > 0))


def _conclude(result: "Result", verb: str, place: str, stats: Path | None) -> None:
    progress = result.progress
    console.print(f"{progress.answered} {verb}, {progress.failed} failed in {progress.seconds:.1f} s{place}")
    print_reuse(progress, result.stats)
    write_stats(stats, result.stats)


def _settings(flags: dict[str, Any]) -> "Settings":
    from ..configs.settings import load_settings
    from ..jobs.encode import with_named_caches

    return with_named_caches(load_settings(**flags))
