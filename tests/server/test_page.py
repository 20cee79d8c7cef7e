"""The stats page in a browser, on a real server with a key. The page's clock moves only when a test moves it."""

import json
import re
import signal
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import open_page
from tests.support.processes import wait_for
from tests.support.samples import chat, image
from tests.support.server import KEY, Server

pytestmark = pytest.mark.chromium
expect.set_options(timeout=30_000)  # The server is busy, and the machine may be.

MARKUP = "<img src=x onerror=alert(1)>"
NOON_S = 1_800_014_400  # in UTC
WORST_CONTRAST = Path(__file__).with_name("worst_contrast.js").read_text()


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """Two batches have ended. Of fourteen more, the oldest runs for longer than the tests, and the rest wait."""
    folder = tmp_path_factory.mktemp("page")

    def create(name, bodies):
        return server.create_batch(folder / "in.jsonl", bodies, metadata={"name": name})

    with Server(tiny_model, folder / "state", in_process=True, max_jobs=1, max_running=1) as server:
        faulty = [chat(image(f"absent-{n}.png")) for n in range(3)] + [chat("Hi", **{MARKUP: 1})]
        server.mixed = create("mixed", [chat(image(1), "What?"), *faulty])
        create(MARKUP, [])
        server.long = create(
            "long", [chat(f"{n}", max_tokens=100, logprobs=False, top_logprobs=0) for n in range(5000)]
        )
        for number in range(13):
            create(f"next-{number}", [chat("Hi")])
        server.await_batch(server.long, lambda now: now.request_counts.completed)
        yield server


@pytest.fixture(scope="module")
def tab(server):
    def stop_the_clock(page):
        page.clock.install(time=NOON_S - 3600)
        page.clock.pause_at(NOON_S)

    with open_page(server.url, before=stop_the_clock, timezone_id="UTC") as page:
        give_key(page, KEY)
        expect(page.locator("#contact")).to_have_text("live")
        yield page


@pytest.fixture
def page(tab):
    tab.unroute_all()
    tab.clock.set_system_time(NOON_S)
    tab.reload()
    expect(tab.locator("#contact")).to_have_text("live")
    return tab


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def alter(page, path, change):
    """From now on, the page gets what `change` makes of the server's answer."""

    def answer(route):
        route.fulfill(json=change(route.fetch().json()))

    page.route(re.compile(rf"\d/{path}(\?|$)"), answer)


def redraw(page):
    """Returns once the page has drawn fresh figures, which is when it sets its state."""
    page.evaluate("document.getElementById('contact').className = ''")
    page.clock.run_for(2000)
    expect(page.locator("#contact")).to_have_class("state live")


def batch(page, name):
    return page.locator(".batch").filter(has=page.locator(".name").get_by_text(name, exact=True))


def figure(page, name):
    return page.locator(f"#figures [data-key='{name}']")


def test_running_batches_come_first_waiting_ones_are_called_so_and_all_can_be_shown(server, page):
    states = page.locator(".batch .state")
    expect(states).to_have_text(["running", *["waiting"] * 5, "failed", "completed"])
    expect(batch(page, "long")).to_contain_text(re.compile(r"about \d.* left"))
    page.get_by_role("button", name="Show all 16").click()
    expect(page.locator(".name b")).to_have_text(["long", *(f"next-{n}" for n in range(13)), MARKUP, "mixed"])
    assert server.openai.batches.list().data[0].status == "validating"


def test_failures_have_their_reasons_as_text(page):
    expect(batch(page, MARKUP)).to_contain_text("in.jsonl holds no requests")
    page.get_by_text("4 lines failed").click()
    expect(page.locator(".reason b")).to_have_text(["3 ×", "1 ×"])  # noqa: RUF001
    expect(page.locator(".reason")).to_contain_text(["absent-0.png", MARKUP])
    expect(page.locator(".reason").first).to_contain_text("lines 2, 3, 4")
    assert not page.locator("img").count()


def test_output_and_errors_download_without_the_key_in_a_url(server, page):
    record, urls = server.openai.batches.retrieve(server.mixed.id), []
    page.on("request", lambda request: urls.append(request.url))
    for label, kind, file_id in [
        ("Output", "output", record.output_file_id),
        ("Errors", "error", record.error_file_id),
    ]:
        with page.expect_download() as download:
            batch(page, "mixed").get_by_role("button", name=label).click()
        assert download.value.suggested_filename == f"{record.id}_{kind}.jsonl"
        assert list(map(json.loads, download.value.path().read_text().splitlines())) == server.rows_of(file_id)
    assert urls and KEY not in " ".join(urls)
    server.openai.files.delete(record.output_file_id)
    batch(page, "mixed").get_by_role("button", name="Output").click()
    expect(batch(page, "mixed")).to_contain_text("Output: it has expired or was deleted")


def test_a_wrong_key_gets_a_message_and_the_right_one_outlasts_a_reload(server, page):
    for path in ("stats/history", "stats/batches", f"stats/batches/{server.mixed.id}/failures"):
        assert httpx.get(f"{server.url}/{path}").status_code == 401
    page.evaluate("sessionStorage.clear()")
    page.reload()
    for wrong in ("wrong", "“wrong”"):
        give_key(page, wrong)
        expect(page.locator("#refusal")).to_contain_text("not this server's key")
    give_key(page, f" “{KEY}” ")
    expect(page.locator("#workers")).to_contain_text("worker-")
    page.reload()
    expect(page.locator("#workers")).to_contain_text("worker-")
    expect(page.get_by_label("API key")).to_be_hidden()


def test_a_frozen_server_shows_as_stale_with_the_time_of_last_contact(server, page):
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(8000)
        expect(page.locator("#stale")).to_contain_text("Last contact was at 12:00:00")
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        assert page.locator("#workers .state").evaluate("it => getComputedStyle(it, '::before').content") == '"was "'
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.locator("main")).to_have_css("filter", "none")


def test_the_charts_are_full_on_opening_and_have_axes(server, page):
    wait_for(lambda: time.sleep(0.1) or server.http.get("/stats/history").json()["answered_a_second"])
    page.reload()
    expect(figure(page, "Throughput").locator("b")).to_have_text(re.compile(r"^[\d.,]*[1-9][\d.,]*/s"))
    assert page.locator("#rates rect.answered_a_second").count()
    tiles = {"prefix_hits": 0, "local_hits": 0, "redis_hits": 3, "disk_hits": 0, "encoded": 1}
    step = {"answered_a_second": 14, "failed_a_second": 1, "tiles": tiles}
    idle = {"steps": [None, *[step] * 59], "start_s": NOON_S - 3600, "answered_a_second": 0}
    alter(page, "stats/history", lambda history: history | idle)
    page.get_by_label("Span").select_option("Last hour")
    expect(page.locator("#rates .axis span")).to_have_text(["20", "10", "0", "11:00", "11:30", "12:00"])
    expect(page.locator("#tiers rect.redis_hits[height='0.75']")).to_have_count(59)
    expect(figure(page, "Throughput").locator("b")).to_have_text("0/s")
    page.locator("#rates svg").press("ArrowLeft")
    expect(page.locator("#rates [role=status]")).to_have_text("11:59:00: answered 14/s, failed 1/s")
    page.locator("#tiers svg").click(position={"x": 1, "y": 9})
    expect(page.locator("#tiers [role=status]")).to_have_text("11:00:00: no figures")
    expect(figure(page, "Redis")).to_contain_text("Not in use")


def test_an_outage_and_a_new_key_are_named_and_their_messages_go(page):
    page.route("**/cancel", lambda route: route.abort())
    page.once("dialog", lambda dialog: dialog.accept())
    batch(page, "long").get_by_role("button", name="Cancel").click()
    expect(batch(page, "long")).to_contain_text("does not answer")
    redraw(page)
    expect(batch(page, "long")).not_to_contain_text("does not answer")
    page.route("**/v1/models", lambda route: route.fulfill(status=401))
    page.clock.run_for(2000)
    expect(page.locator("#refusal")).to_contain_text("no longer takes the key")
    page.route("**/v1/models", lambda route: route.abort())
    give_key(page, KEY)
    expect(page.locator("#refusal")).to_contain_text("could not be checked: the server does not answer")
    page.unroute_all()
    redraw(page)
    expect(page.get_by_label("API key")).to_be_hidden()


def with_troubles(stats):
    stats["tiles"] |= {"total": 20, "encoded": 15}
    stats["prompt_tokens"]["text_before_picture"] = 1234
    stats["misses"] = {"new": 1, "lost": 2, "other_settings": 3, "cache_down": 4, "unknown": 5}
    stats["other_precisions"] = {"tiles": 4, "answers": 1}
    stats["saved"] = {"encoding_s": 600, "prefill_s": None}
    return stats | {"advice": [MARKUP, "Put the picture first."], "notices": ["unbroken" * 30]}


def test_it_says_why_tiles_missed_and_what_the_caches_saved(page):
    alter(page, "stats", with_troubles)
    redraw(page)
    expect(page.locator("#advice p")).to_have_text([MARKUP, "Put the picture first."])
    expect(page.locator("#misses b")).to_have_text(list("12345"))
    expect(page.locator("#misses")).to_contain_text("1,234 prompt tokens")
    expect(page.locator("#sources")).to_contain_text("From another precision: 4 tiles, 1 kept answer.")
    expect(figure(page, "Compute time saved")).to_contain_text(re.compile("encoding 10 min.*prefill unknown"))
    expect(figure(page, "Encoding saved")).to_contain_text("25%")


def test_a_redraw_keeps_the_selection_the_focus_and_open_details_even_as_rows_move(server, page):
    page.get_by_text("4 lines failed").click()
    batch(page, "mixed").locator("code").select_text()
    alter(page, "stats/batches", lambda overview: overview | {"batches": overview["batches"][::-1]})
    redraw(page)
    expect(page.locator(".name b").first).to_have_text("mixed")
    assert page.evaluate("getSelection().toString()") == server.mixed.id
    expect(page.locator(".reason").first).to_be_visible()
    (button := batch(page, "long").get_by_role("button")).focus()
    page.unroute_all()
    redraw(page)
    expect(page.locator(".name b").first).to_have_text("long")
    expect(button).to_be_focused()


def test_it_fits_each_width_and_all_text_has_contrast(page):
    alter(page, "stats", with_troubles)
    redraw(page)
    page.get_by_text("4 lines failed").click()
    expect(page.locator(".reason")).to_have_count(2)
    for width in (390, 768, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        parts = page.locator("h3, .axis span, .legend span, .batch > *, .actions button").evaluate_all(
            "all => all.filter(it => !it.matches('.actions')).map(it => it.getBoundingClientRect().toJSON())"
        )
        assert not [(a, b) for index, a in enumerate(parts) for b in parts[:index] if overlap(a, b)]
        assert page.locator("button").evaluate_all("all => all.every(it => it.offsetHeight < 40)")  # on one line
    for state in ("", "stale"):
        page.locator("main").evaluate("(main, state) => main.className = state", state)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert 4.5 <= page.evaluate(WORST_CONTRAST) < 21


def overlap(a, b):
    return all(
        min(a[end], b[end]) - max(a[start], b[start]) > 1 for start, end in [("left", "right"), ("top", "bottom")]
    )


def test_cancel_asks_first_and_a_restart_keeps_the_batches_but_not_the_charts(server, page):
    """This comes last, since it ends the batch that the others look at."""
    cancel = batch(page, "long").get_by_role("button", name="Cancel")
    page.once("dialog", lambda dialog: dialog.dismiss())
    cancel.click()
    redraw(page)
    assert server.openai.batches.retrieve(server.long.id).status == "in_progress"
    page.once("dialog", lambda dialog: dialog.accept())
    cancel.click()
    expect(batch(page, "long").locator(".state")).to_contain_text("cancel")
    assert "seconds_left" not in server.await_batch(server.long, lambda now: now.status == "cancelled").model_extra
    expect(page.locator("#tiers rect.encoded")).to_have_count(1)
    server.stop()
    page.clock.run_for(8000)
    expect(page.locator("#contact")).to_have_text("stale")
    server.start()
    page.get_by_label("Span").select_option("Last hour")
    expect(page.locator("#contact")).to_have_text("live")
    expect(page.locator("#tiers rect.encoded")).to_have_count(0)
    page.get_by_role("button", name="Show all 16").click()
    expect(batch(page, "long").locator(".state")).to_have_text("cancelled")
    expect(page.get_by_role("button", name="Show fewer")).to_be_in_viewport()
