from importlib.resources import files

import pytest

from prefill_pool.configs.errors import SetupError
from prefill_pool.configs.settings import Settings, load_settings


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "pool.toml"
    config.write_text('\ufeffworkers = 1\r\nchunk_tokens = 1\r\nmax_running = 1\r\nchat_template = "t.jinja"')
    monkeypatch.setenv("PREFILL_POOL_WORKERS", "2")
    monkeypatch.setenv("PREFILL_POOL_CHUNK_TOKENS", "2")
    settings = load_settings(config, workers=3, chunk_tokens=None)
    assert (settings.workers, settings.chunk_tokens, settings.max_running) == (3, 2, 1)
    assert settings.chat_template == tmp_path / "t.jinja"


@pytest.mark.parametrize(
    "text, cause", [("wrokers = 2", "wrokers: unknown"), ("workers = 0", "workers"), ("\nworkers 2", "line 2")]
)
def test_a_bad_config_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "pool.toml").write_text(text)
    with pytest.raises(SetupError, match=rf"pool\.toml.*{cause}"):
        load_settings(tmp_path / "pool.toml")


def test_the_variables_of_a_kubernetes_service_with_our_name_are_no_settings(tmp_path, monkeypatch):
    (config := tmp_path / "pool.toml").write_text("port = 9000")
    without = Settings(), load_settings(), load_settings(config)
    link = "tcp://10.0.0.11:8000"
    service = {"PORT": link, "PORT_8000_TCP": link, "SERVICE_HOST": "10.0.0.11", "SERVICE_PORT": "8000"}
    for name, value in service.items():
        for prefix in ("PREFILL_POOL", "PREFILL_POOL_REDIS", "PREFILL_POOL_SERVER"):
            monkeypatch.setenv(f"{prefix}_{name}", value)
    assert (Settings(), load_settings(), load_settings(config)) == without
    monkeypatch.setenv("PREFILL_POOL_PORT", "eighty")
    with pytest.raises(SetupError, match="port"):
        load_settings()


def test_the_local_config_spells_out_the_defaults():
    assert load_settings(files("prefill_pool.configs") / "local.toml") == load_settings()


def test_any_word_about_workers_or_a_cluster_keeps_a_small_job_on_ray(monkeypatch):
    assert load_settings(model="any", redis="redis://localhost", precision="f32", device="cpu").leaves_workers_open
    for given in [{"workers": 1}, {"max_workers": 2}, {"address": "auto"}, {"pool": "p"}, {"device": "GPU"}]:
        assert not load_settings(**given).leaves_workers_open
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert not load_settings().leaves_workers_open
