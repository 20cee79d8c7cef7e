import json

from tests.releases.settings import settings_in


def test_a_file_with_every_setting_means_what_it_did(sample):
    assert settings_in(sample / "every-setting.toml") == json.loads((sample / "every-setting.json").read_text())
