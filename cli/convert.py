"""The command that turns documents into Markdown, docling's JSON or DocTags."""

import json
from typing import Annotated, Any

import typer

from .display import console, print_reuse, progress_bar, user_errors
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
        from .conversion import Conversion
        from .remote import Remote

        check_stats_path(stats, *sources, output)
        with progress_bar("uploading" if server else "reading pages") as show:
            job = Conversion(sources, output, to, pages, max_tokens, show, encoding)
            result, binder = job.on_server(Remote(server, api_key), settings) if server else job.here(settings)
        progress = result.progress
        kept = f", {progress.kept} kept from before" if progress.kept else ""
        console.print(f"{_count(progress.answered, 'page')} read{kept} in {progress.seconds:.1f} s")
        for page in binder.mended:
            console.print(f"{page} was read to its end in a retry")
        print_reuse(progress, result.stats)
        console.print(f"{_count(binder.files, 'file')} in {output}")
        if is_incomplete := bool(binder.faulty_pages or binder.unwritten):
            console.print(f"Incomplete pages: {binder.faulty_pages}. Documents not written: {binder.unwritten}.")
        if stats:
            stats.write_text(json.dumps(result.stats, indent=2) + "\n")
        raise typer.Exit(int(is_incomplete))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
