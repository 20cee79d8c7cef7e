"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from .display import print_summary, progress_bar, user_errors
from .options import with_pool_flags

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Ask a vision-language model many questions about many pictures, and encode each picture once."""


@app.command()
@with_pool_flags
def run(
    input: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="A rerun resumes it.")],
    stats: Annotated[Path | None, typer.Option(metavar="FILE", help="Write this run's stats as JSON.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="Answer N lines, and project the rest.")] = None,
    **settings: Any,
) -> None:
    """Answer a batch file."""
    with user_errors():
        from .. import api

        if stats and (
            stats.is_dir() or not stats.parent.is_dir() or stats.resolve() in (input.resolve(), output.resolve())
        ):
            raise api.SetupError(f"--stats {stats} must be a file of its own, in a folder that exists")
        with progress_bar() as show:
            result = api.run(input, output, limit=limit, on_progress=show, **settings)
        print_summary(result.progress, output)
        if stats:
            stats.write_text(json.dumps(result.stats, indent=2) + "\n")
    raise typer.Exit(1 if result.progress.failed else 0)
