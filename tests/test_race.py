"""How the race is judged."""

import pytest

from benchmarks.lineup import COLD, LLAMA, OURS, VLLM
from benchmarks.report import report

ENTRANTS = {  # with the seconds that each took
    "ours-auto": (OURS, "auto", 2),
    "ours-int8": (OURS, "int8", 1),
    "ours-f32": (OURS, "f32", 5),
    "vllm-bf16": (VLLM, "bf16", 6),
    "vllm-int8": (VLLM, "int8", 3),
    "llama-f32": (LLAMA, "f32", 4),
}


def results(llama_prompt_tokens):
    contestants, turns = {}, []
    for name, (system, precision, seconds) in ENTRANTS.items():
        contestants[name] = {"system": system, "precision": precision, "startup_s": 1, "caveat": ""}
        answers = [["Zebra", llama_prompt_tokens if system == LLAMA else 881, 1]]
        turns.append({"workload": COLD, "contestant": name, "seconds": seconds, "units": 1, "answers": answers})
    return {"machine": "a CPU", "isa": "avx2", "photos": "real", "contestants": contestants, "turns": turns}


def test_our_default_races_the_fastest_floats_and_our_int8_the_fastest_of_all(capsys, tmp_path):
    report(results(881), tmp_path / "chart.svg")
    printed = capsys.readouterr().out
    assert "auto | 2.00x | 3.00x | not run | 2.00x |" in printed
    assert "int8 | 3.00x | 3.00x | not run | 4.00x |" in printed


def test_a_few_more_prompt_tokens_are_reported_and_another_tile_fails_the_race(capsys):
    report(results(883), None)
    assert "by up to +2 tokens" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="llama-f32 in cold"):
        report(results(947), None)
