import pytest

from prefill_pool.storage.reader import media_name
from prefill_pool.storage.redaction import redact_within, redacted

LOGINS = ["me:S", "S", "me:S/x", "me:/S", "me:12/S", "me:S?x", "me:S#x", "me:S@x/S", "me@corp.com:S/x", "me:S/x@y/S"]
ENDINGS = ["?k=S", "?S", "#access_token=S", "#S", ";jsessionid=S", ";k=S?k=S#k=S", "&token=S", "?pin=1234", "?a=1;k=S"]
HARMLESS = [
    "https://host.com/a@2x.png",
    "http://store:9000/a@2x.png",
    "https://host.com:8443/npm/icons@1.2/a;b.png",
    "https://host.com/@ann/a b.png?id=x7&w=80&product=12",
    "http://[::1]:80/a.png;v=2",
    "https://host.com/x.zip?v=1#member=a?b=c.pdf#page=2",
    "https://host.com/a.pdf#page=2",
    "s3://bucket/a@b/key=1/c?d=e&f=g.jpg#page=2",
]


@pytest.mark.parametrize(
    "url", [*(f"https://{it}@host.com/a.png" for it in LOGINS), *(f"https://host.com/a.png{it}" for it in ENDINGS)]
)
def test_a_name_a_link_and_a_text_lose_the_same_secrets(url):
    assert media_name(url) == redacted(url) == "https://host.com/a.png"
    assert (
        redact_within(f'["{url}"] ({url}).', lambda _: "*") == '["https://host.com/a.png*"] (https://host.com/a.png*).'
    )


@pytest.mark.parametrize("url", HARMLESS)
def test_what_is_harmless_stays(url):
    assert redacted(url) == redact_within(url, lambda _: "*") == url


@pytest.mark.parametrize(
    "text, wanted",
    [
        ("https://h.com/a b.png?k=S", "https://h.com/a b.png*"),
        ("https://h.com/a,ftp://me:S@h.com/b", "https://h.com/a,ftp://h.com/b*"),
        ("https://h.com/fit/https://me:S@i.com/a", "https://h.com/fit/https://i.com/a*"),
        ("https://h.com/a;k=S/b.pdf?id=7&k=S#page=2", "https://h.com/a/b.pdf?id=7#page=2*"),
        ("https://h.com/x.zip#member=a.png?token=S", "https://h.com/x.zip#member=a.png*"),
        ("s3://key:S/x@bucket/a?X-Amz-Signature=S", "s3://bucket/a*"),
        ("h.com/a.png?se=1&sig=S and more", "h.com/a.png* and more"),
        ("Is https://h.com good? Yes & no; a=b #1", "Is https://h.com good? Yes & no; a=b #1"),
    ],
)
def test_each_url_in_a_text_is_redacted(text, wanted):
    assert redact_within(text, lambda _: "*") == wanted
