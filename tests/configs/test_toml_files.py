import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import load_settings
from prefill_pool.data.questions import read_questions

DOTTED = ".".join(["a"] * 20_000)


@pytest.mark.parametrize("read", [read_questions, load_settings])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "too deeply"),
        ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "too deeply"),
        (f"\n{DOTTED} = 1", "line 2: a key has more than"),
        (f"[[ {DOTTED} ]]", "a key has more than"),
        ("a = {b = 1, " + " . ".join(['"a b"'] * 20_000) + " = 1}", "a key has more than"),
        ("#" * 2_000_000, "longer than the limit"),
    ],
    ids=["arrays", "tables", "key", "header", "quoted", "long"],
)
def test_a_file_that_would_take_long_to_parse_is_refused_by_name(tmp_path, read, text, cause):
    (path := tmp_path / "deep.toml").write_text(text)
    with pytest.raises(SetupError, match=f"deep.toml.*{cause}"):
        read(path)
