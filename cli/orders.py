"""`--on-server`: hands a command to a server, and watches it there."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import typer

from ..configs.errors import SetupError
from .display import progress_bar
from .program import STOPPED, console

if TYPE_CHECKING:
    from ..jobs.orders import Order
    from ..pipeline.progress import Result


def run_on_server(order: "Order", flags: Mapping[str, Any], server: str | None, api_key: str | None) -> "Result":
    from ..jobs.backends import check_server_flags
    from ..pipeline.backends.remote import Remote

    if not server:
        raise SetupError("--on-server needs --server URL")
    check_server_flags(flags)
    with contextlib.closing(Remote(server, api_key)) as remote:
        batch_id = order.hand_over(remote)
        console.print(
            f"The server has the job as {batch_id}. It goes on if you leave, and this command finds it again."
        )
        try:
            with progress_bar("waiting for the server") as show:
                return order.follow(remote, batch_id, show)
        except KeyboardInterrupt:
            console.print(f"The job goes on. To end it, POST to /v1/batches/{batch_id}/cancel.")
            raise typer.Exit(STOPPED) from None
