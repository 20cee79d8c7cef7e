"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from .display import console, print_stats, print_summary, progress_bar, user_errors
from .options import ApiKey, Input, Output, Server, with_pool_flags

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Ask a vision-language model many questions about many pictures, and encode each picture once."""


@app.command()
@with_pool_flags()
def run(
    input: Input,
    output: Output,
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
        with progress_bar("starting workers") as show:
            result = api.run(input, output, limit=limit, on_progress=show, **settings)
        print_summary(result.progress, output)
        if stats:
            stats.write_text(json.dumps(result.stats, indent=2) + "\n")
    raise typer.Exit(1 if result.progress.failed else 0)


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
    """Run a batch file, with the local media that it names, as a Ray job on a server."""
    with user_errors():
        from .remote import Remote
        from .submit import submit

        with progress_bar("uploading") as show:
            progress = submit(input, output, Remote(server, api_key), show)
        print_summary(progress, output)
    raise typer.Exit(1 if progress.failed else 0)


@app.command()
def scale(workers: Annotated[int, typer.Argument(metavar="N", min=1)], server: Server, api_key: ApiKey = None) -> None:
    """Set how many workers a server's pool has. Those that go finish their requests first."""
    with user_errors():
        from .remote import Remote

        Remote(server, api_key).call("POST", "/scale", json={"workers": workers})
        console.print(f"Scaling to {workers}; `prefill-pool stats` shows how far it has come.")


@app.command()
def stats(
    server: Server, api_key: ApiKey = None, as_json: Annotated[bool, typer.Option("--json", help="As JSON.")] = False
) -> None:
    """Show a server's hit rates and workers."""
    with user_errors():
        from .remote import Remote

        document = Remote(server, api_key).call("GET", "/stats")
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        print_stats(document)


@app.command()
@with_pool_flags("config", "address", "precision")
def devices(**settings: Any) -> None:
    """List each node's devices, and the precision that a pool on them would use."""
    with user_errors():
        from ..configs.settings import load_settings
        from .devices import print_devices

        print_devices(load_settings(**settings))
