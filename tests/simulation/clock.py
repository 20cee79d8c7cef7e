"""An event loop on a fake clock, which jumps ahead whenever all tasks wait."""

import asyncio
import selectors


class _Clock(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self.now_s += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now_s


def simulate(coroutine):
    """Runs it. An exception in any callback or background task fails the run too."""
    faults = []
    with asyncio.Runner(loop_factory=_Loop) as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(lambda _, context: faults.append(context.get("exception") or context["message"]))

        def watched_task(loop, coroutine, **options):
            task = asyncio.Task(coroutine, loop=loop, **options)
            task.add_done_callback(lambda _: task.cancelled() or (task.exception() and faults.append(task.exception())))
            return task

        loop.set_task_factory(watched_task)
        try:
            return runner.run(coroutine)
        finally:
            if faults:
                raise faults[0]


async def forever():
    await asyncio.Event().wait()
