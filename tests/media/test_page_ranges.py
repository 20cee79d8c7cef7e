"""How users name the pages that they want."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefill_pool.configs.errors import SetupError
from prefill_pool.media.pages import PageRanges


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("1-3,7", [1, 2, 3, 7]),
        (" 7 , 1 \u2013 3, 2,", [1, 2, 3, 7]),
        ("7-", [7, 8]),
        ("7-999999999999999999,20", [7, 8]),
        ("All", [*range(1, 9)]),
        (range(7, 10**30), [7, 8]),
        (np.array([3, 1, 3]), [1, 3]),
    ],
)
def test_pages_are_taken_as_people_write_them(given, wanted):
    assert list(PageRanges.of(given).within(8)) == wanted


@pytest.mark.parametrize("given", ["", "0", "3-1", "-3", "1 2", "1-2-3", "1.5", "9" * 5000, [], [0], [True], [1.0], 3])
def test_what_names_no_pages_is_refused(given):
    with pytest.raises(SetupError, match=r"^pages"):
        PageRanges.of(given)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), min_size=1), st.integers(1, 30))
def test_ranges_give_what_a_set_of_their_pages_gives(ranges, count):
    wanted = {page for first, more in ranges for page in range(first, first + more + 1) if page <= count}
    parsed = PageRanges.parse(",".join(f"{first}-{first + more}" for first, more in ranges))
    assert list(parsed.within(count)) == sorted(wanted)


@pytest.mark.parametrize("rounds", [1, pytest.param(30, marks=pytest.mark.thorough)])
def test_any_text_is_ranges_or_a_clear_error(rounds):
    chance, taken = random.Random(1), 0
    for _ in range(2000 * rounds):
        try:
            ranges = PageRanges.parse(
                "".join(chance.choices("0123499,,-- \u2013\u0663\xb2a\n\0", k=chance.randrange(9)))
            )
        except SetupError:
            continue
        assert (found := list(ranges.within(50))) == sorted(set(found) & set(range(1, 51)))
        taken += 1
    assert taken
