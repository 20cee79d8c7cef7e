"""What a settings file comes to. A release's own Python runs this file to record that."""

import json
from pathlib import Path

from pydantic import SecretStr

from prefill_pool.configs.settings import load_settings


def settings_in(path):
    """The values that a settings file comes to, with paths relative to it."""

    def plain(value):
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value.relative_to(path.parent))

    settings = load_settings(path)
    return json.loads(json.dumps({name: getattr(settings, name) for name in settings.model_fields_set}, default=plain))


if __name__ == "__main__":
    values = settings_in(Path("every-setting.toml").absolute())
    Path("every-setting.json").write_text(json.dumps(values, indent=1, sort_keys=True) + "\n")
