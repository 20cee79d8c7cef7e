"""A program that was written against a release keeps working."""

import json

import pytest

from tests.releases.surface import REQUIRED, breaks, settings_in, surface


def test_every_released_name_flag_route_and_setting_still_holds(sample):
    assert list(breaks(json.loads((sample / "surface.json").read_text()), surface())) == []


def test_a_file_with_every_setting_means_what_it_did(sample):
    wanted = json.loads((sample / "every-setting.json").read_text())
    assert wanted.keys() == json.loads((sample / "surface.json").read_text())["settings"].keys()
    assert settings_in(sample / "every-setting.toml") == wanted


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ({"run": {"input": "None", "limit": "1", "more": "2"}, "walk": {"far": REQUIRED}}, []),
        ({}, ["run is gone"]),
        ({"run": {"input": REQUIRED}}, ["run has lost limit"]),
        ({"run": {"input": REQUIRED, "limit": "2"}}, ["run: limit was 1, and is 2"]),
        ({"run": {"input": REQUIRED, "limit": REQUIRED}}, ["run: limit was 1, and is required"]),
        ({"run": {"input": REQUIRED, "limit": "1", "more": REQUIRED}}, ["run also requires more"]),
    ],
)
def test_the_comparison_allows_additions_and_sees_each_kind_of_break(new, found):
    assert list(breaks({"run": {"input": REQUIRED, "limit": "1"}}, new)) == found
