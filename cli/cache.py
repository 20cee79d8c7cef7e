"""The `cache` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from rich.table import Column, Table

from ..configs.errors import RequestError, SetupError
from .display import console, out, user_errors
from .options import with_pool_flags

if TYPE_CHECKING:
    from ..configs.settings import Settings

app = typer.Typer(no_args_is_help=True, help="Look into, export or clear a cache: by default, the one of `ask`.")

_PLACES = ("config", "redis", "cache_dir")


@app.command()
@with_pool_flags(*_PLACES)
def info(**flags: Any) -> None:
    """Count entries and bytes, by model and kind."""
    with user_errors():
        from ..cache.inventory import holdings, named_tiers

        for place, tier in named_tiers(_settings(flags)):
            held = holdings(tier) if tier else []
            print(f"{place}: {decimal(sum(row.size_bytes for row in held)) if held else 'empty'}")
            numbers = (Column(name, justify="right") for name in ("entries", "bytes"))
            table = Table(Column("model", overflow="fold"), "kind", *numbers, box=None)
            for row in held:
                table.add_row(row.model, row.kind, f"{row.entries:,}", f"{row.size_bytes:,}")
            if held:
                out.print(table)


@app.command()
@with_pool_flags(*_PLACES)
def clear(**flags: Any) -> None:
    """Delete prefill-pool's entries, and nothing else."""
    with user_errors():
        from ..cache.inventory import clear, named_tiers

        for place, tier in named_tiers(_settings(flags)):
            print(f"{place}: freed {decimal(clear(tier) if tier else 0)}")


@app.command()
@with_pool_flags(*_PLACES, "model", "revision", "weights", "device", "precision", "detail")
def export(
    paths: Annotated[list[str], typer.Argument(metavar="FILE", help="Pictures, videos, or any source of `ask`.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.safetensors")],
    **flags: Any,
) -> None:
    """Write files' embeddings for transformers. What the cache lacks is encoded."""
    with user_errors():
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        from ..asking.sources import Sources
        from ..media.pages import shown_by
        from ..media.reader import ALLOW_ALL, MediaReader
        from ..workers.export import Exporter

        if output.suffix != ".safetensors" or not output.parent.is_dir():
            raise SetupError(f"the output {output} must end in .safetensors, in a folder that exists")
        sources = Sources.find(paths, whole_names=True)
        exporter, reader = Exporter(_settings(flags)), MediaReader(ALLOW_ALL, Path.cwd()).for_job()
        tensors: dict[str, Any] = {}
        try:
            with console.status("exporting"):
                for item in sources.of_kinds(exporter.kinds):
                    if item.fault:
                        raise RequestError(item.fault)
                    data = item.data or shown_by(reader.lease(item.url), item.name).content.data
                    tensors |= exporter.tensors(item.name, item.kind, data)
            save_file(tensors, output, exporter.metadata | {"format": "pt"})
        except (RequestError, SafetensorError) as error:
            raise SetupError(f"nothing was written to {output}: {error}") from None
        console.print(f"{exporter.tiles} tiles, {exporter.tiles_encoded} encoded: {output}")


def _settings(flags: dict[str, Any]) -> "Settings":
    from ..asking.disk_cache import with_user_cache
    from ..configs.settings import load_settings

    settings = load_settings(**flags)
    return settings if settings.redis else with_user_cache(settings)
