"""From one line of a batch to its output row. Batches, `ask` and `Pool.ask` all go this way."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace

from ..configs.errors import SetupError, as_request_error
from ..media.reader import MediaReader, Unreadable
from .answering import Pipeline, Prepared
from .batch_input import Line
from .batch_output import answered_row, failed_row
from .responses import Json


def start_line(
    pipeline: Pipeline,
    number: int,
    line: Line,
    reader: MediaReader,
    stands: Callable[[Prepared | Unreadable], bool] = lambda _: False,
) -> Future[Json | None]:
    """Its row, or None if an earlier answer `stands`, given the prepared line or why its media cannot be read.

    A fault of the line is a row too. Only a `SetupError` fails the future, and cancelling it stops the work.
    """
    row: Future[Json | None] = Future()
    custom_id = line.custom_id  # the callbacks must not keep the line's body or its media alive

    def fail(error: BaseException) -> None:
        if isinstance(error, SetupError):
            row.set_exception(error)
        else:
            pipeline.count_failure()
            row.set_result(failed_row(number, custom_id, as_request_error(error)))

    def finish(response: Future[Json]) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled just now
            if response.cancelled():
                row.cancel()
            elif error := response.exception():
                fail(error)
            else:
                row.set_result(answered_row(number, custom_id, response.result(), fingerprint))

    try:
        if line.fault:
            raise line.fault
        prepared = pipeline.prepare(line.url, line.body, reader)
        fingerprint = prepared.fingerprint
        if stands(prepared):
            row.set_result(None)
        else:
            # A job's reader keeps what its next lines need. On Ray, a lease would be a second copy of all in flight.
            response = pipeline.submit(replace(prepared, leases=()))
            row.add_done_callback(lambda _: response.cancel())
            response.add_done_callback(finish)
    except Unreadable as error:
        if stands(error):
            row.set_result(None)
        else:
            fail(error)
    except Exception as error:
        fail(error)
    return row
