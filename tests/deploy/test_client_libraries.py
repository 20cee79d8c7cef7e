import os
import subprocess
from pathlib import Path

import pytest

from tests.support.server import KEY, Server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.clients
@pytest.mark.real_model
def test_each_library_gets_a_typed_answer_about_a_picture(tmp_path):
    with Server("HuggingFaceTB/SmolVLM-500M-Instruct", tmp_path / "state", in_process=True, detail="low") as server:
        environment = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
        command = [os.environ["CLIENTS_PYTHON"], EXAMPLES / "typed_clients.py", EXAMPLES / "shapes/b.png"]
        lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["green"] * 7
