"""The command that turns documents into Markdown, docling's JSON or DocTags."""

from typing import Annotated, Any

import typer

from .display import console, print_reuse, progress_bar, user_errors, write_stats
from .options import SERVER_OPTION, ApiKey, Encoding, Pages, Stats, check_stats_path, with_pool_flags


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
    **settings: Any,
) -> None:
    """Turn each PDF, TIFF or picture into one text file."""
    with user_errors():
        from ..configs.settings import load_settings
        from ..data.doctags.page import DEFAULT_MODEL
        from ..data.sources.find import SourceOptions
        from ..jobs.backends import backend_for
        from ..jobs.convert import convert

        check_stats_path(stats, *sources, output)
        loaded, options = load_settings(**settings), SourceOptions(None, pages, encoding)
        model = loaded.model if "model" in loaded.model_fields_set else DEFAULT_MODEL
        flags = settings | {"model": model} | ({"config": None} if server else {})
        detail = loaded.detail if settings["detail"] else "high"  # A setting for photos would make pages illegible.
        with (
            progress_bar("uploading" if server else "reading pages") as show,
            backend_for(flags, server, api_key) as open_backend,
        ):
            result = convert(sources, output, open_backend, options, to, max_tokens, detail, show)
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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
