import threading

from prefill_pool.engine.tasks import Embed, Prompt, Task
from prefill_pool.workers import in_flight


def test_the_media_window_grows_with_the_pool(monkeypatch):
    monkeypatch.setattr(in_flight, "_BASE_MEDIA_BYTES", 10)
    monkeypatch.setattr(in_flight, "_MEDIA_BYTES_A_WORKER", 1)
    held = in_flight.InFlight(bytes, lambda _: None)
    held.add(Task("first", Prompt([0]), Embed()), {"a": bytes(8)}, None)
    second = threading.Thread(target=held.add, args=[Task("second", Prompt([0]), Embed()), {"b": bytes(8)}, None])
    second.start()
    for workers, fits in [(5, False), (6, True)]:
        held.fit_to(workers)
        second.join(30 if fits else 0.05)
        assert len(held.all()) == 1 + fits
