import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefill_pool.configs.errors import RequestError, SetupError
from prefill_pool.pipeline.templates import ChatTemplate


def test_compiled_templates_are_kept_by_text_up_to_a_bound_and_dropped_on_replacement():
    template = ChatTemplate("a", max_compiled=2)
    assert [template.render(text) for text in (None, "a", "b", "a", "c", "b")] == list("aabacb")
    assert template.take_counts() == (2, 4)
    template.replace("b")
    assert template.render() == "b" and template.take_counts() == (0, 1)


def test_no_thread_sees_a_stale_or_torn_template():
    template, replaced, done = ChatTemplate("0{{ x }}0"), [0], threading.Event()

    def watch():
        while not done.is_set():
            floor = replaced[0]
            first, second = template.render(x=" ").split()
            assert first == second and int(first) >= floor

    with ThreadPoolExecutor(3) as threads:
        watchers = [threads.submit(watch) for _ in range(3)]
        for version in range(1, 60):
            template.replace(f"{version}{{{{ x }}}}{version}")
            replaced[0] = version
            done.wait(0.001)
        done.set()
        for watcher in watchers:
            watcher.result()


@pytest.mark.parametrize("text", ["{{ x.__class__.__mro__ }}", "{{ x.append(1) }}", "{{ raise_exception('no') }}"])
def test_a_template_stays_in_its_sandbox(text):
    with pytest.raises(RequestError, match="template"):
        ChatTemplate(text).render(x=[])


def test_a_syntax_error_names_its_line():
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate("\n{% for %}")
