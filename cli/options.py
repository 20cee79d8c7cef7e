"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..configs.errors import SetupError

Command = Callable[..., None]


def _pool_flag(kind: Any, metavar: str, text: str) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=text)]


# Their defaults stand in the settings, so each is None here.
_POOL_FLAGS = {
    "model": _pool_flag(str, "ID_OR_FOLDER", "A hub id or a folder."),
    "revision": _pool_flag(str, "REV", "A hub model's branch, tag or commit. Without it, the newest."),
    "served_model_name": _pool_flag(str, "NAME", "What responses and /v1/models call the model."),
    "embedding_model": _pool_flag(str, "ID_OR_FOLDER", "A SigLIP, for embed, search and the probe of --agree."),
    "config": _pool_flag(Path, "FILE.toml", "Settings, which flags and PREFILL_POOL_* variables override."),
    "in_process": _pool_flag(bool, "", "One engine on all cores in this process, without Ray."),
    "workers": _pool_flag(int, "N", "How many workers in all. Any number uses all cores."),
    "device": _pool_flag(str, "CPU|GPU.0|...", "An OpenVINO device."),
    "encoder_device": _pool_flag(str, "GPU|NPU|...", "Another device for the vision encoder."),
    "weights": _pool_flag(
        str, "stored|int8|int4", "Fewer bits save memory, and change some answers. int4 decodes faster."
    ),
    "precision": _pool_flag(
        str, "auto|f32|bf16|f16|int16|int8", "auto takes 16 bits where it can; int8 encodes faster."
    ),
    "chunk_tokens": _pool_flag(int, "N", "The most tokens in one forward pass."),
    "redis": _pool_flag(str, "URL", "A Redis that outlives the run. Without it, a private one."),
    "cache_dir": _pool_flag(Path, "DIR", "Keep embeddings on disk too, on each node."),
    "prefix_cache": _pool_flag(bool, "", "Reuse the KV of prompts' common beginnings."),
    "detail": _pool_flag(str, "low|medium|high", "For images that give none. low is one tile."),
    "address": _pool_flag(str, "HOST:PORT", "A Ray cluster. Without it, RAY_ADDRESS or a private Ray."),
    "pool": _pool_flag(str, "NAME", "The pool that `serve` keeps, or that a run joins."),
    "verbose": _pool_flag(bool, "", "Show Ray's and the workers' logs."),
}

SERVER_OPTION = typer.Option(metavar="URL", envvar="PREFILL_POOL_SERVER", help="Where `serve` listens.")
Server = Annotated[str, SERVER_OPTION]
ApiKey = Annotated[str | None, typer.Option(metavar="K", help="Or PREFILL_POOL_API_KEY, which `ps` does not show.")]
OnServer = Annotated[
    bool,
    typer.Option("--on-server", help="Hand a job from bucket to bucket to --server, where it outlives this command."),
]
Input = Annotated[str, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")]
Output = Annotated[str, typer.Option("--output", "-o", metavar="OUT.jsonl", help="A rerun goes on with it.")]
MediaColumn = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A manifest's paths, URLs or bytes. Repeat it for several.")
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of manifests, and names in archives, that are not UTF-8: cp1252.")
]
Pages = Annotated[str | None, typer.Option(metavar="1-3,7", help="Only these pages of each document.")]
Stats = Annotated[Path | None, typer.Option(metavar="FILE", help="Write this run's stats as JSON.")]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="Give N answers, and estimate the rest.")]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Answer nothing: count the work, and estimate its time.")]


def check_stats_path(stats: Path | None, *others: str | Path) -> None:
    if stats and (
        stats.is_dir() or not stats.parent.is_dir() or stats.resolve() in (Path(it).resolve() for it in others)
    ):
        raise SetupError(f"--stats {stats} must be a file of its own, in a folder that exists")


def with_pool_flags(*only: str) -> Callable[[Command], Command]:
    """Shows typer the pool's flags, or some of them, in place of the command's `**settings`."""
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_POOL_FLAGS[name])
        for name in only or _POOL_FLAGS
    ]

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
        return command

    return decorate
