"""Times chat templates with and without the cache of compiled ones, beside transformers."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

TEMPLATE = """\
{% if tools %}
<|im_start|>system
You may call these functions:
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
{% if message['role'] not in ['system', 'user', 'assistant'] %}
{{ raise_exception('unknown role ' + message['role']) }}
{% endif %}
<|im_start|>{{ message['role'] }}
{{ message['content'] | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
ROUNDS, CALLS = 10, 200


def talk(count: int, text: str = "What is the weather like today?") -> list[dict[str, str]]:
    return [{"role": ["user", "assistant"][turn % 2], "content": text} for turn in range(count)]


def tools(count: int) -> list[dict[str, object]]:
    properties = {"city": {"type": "string", "description": "Where"}, "unit": {"type": "string", "enum": ["C", "F"]}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"description": "Looks up the weather in a city.", "parameters": parameters}
    return [{"type": "function", "function": {"name": f"weather_{index}", **function}} for index in range(count)]


# With the mean that OpenVINO GenAI reports for such a prompt, in milliseconds, on its own hardware and template.
PROMPTS = {
    "1 short message": (talk(1), None, 0.102),
    "2 short messages": (talk(2), None, 0.107),
    "6 short messages": (talk(6), None, 0.175),
    "2 messages of 2,200 characters": (talk(2, "A sentence. " * 183 + "End."), None, 0.129),
    "2 messages, 1 tool": (talk(2), tools(1), 0.146),
    "6 messages, 3 tools": (talk(6), tools(3), 0.302),
}


def mean_ms(render: Callable[[], object], calls: int = CALLS) -> float:
    render()
    started = time.perf_counter()
    for _ in range(calls):
        render()
    return (time.perf_counter() - started) / calls * 1e3


def serve_transformers() -> None:
    """Its innermost rendering function, which has a cache of its own."""
    from transformers.utils.chat_template_utils import render_jinja_template

    print("{}", flush=True)
    for line in sys.stdin:
        messages, tool_list, _ = PROMPTS[json.loads(line)["prompt"]]
        render = partial(
            render_jinja_template, [messages], tool_list, chat_template=TEMPLATE, add_generation_prompt=True
        )
        print(json.dumps({"ms": mean_ms(render), "text": render()[0][0]}), flush=True)


def main() -> None:
    from benchmarks.harness import Rival, machine, print_table
    from prefill_pool.pipeline.templates import ChatTemplate

    def compiled_anew(**variables: object) -> str:
        template._compiled.clear()
        return template.render(**variables)

    rows, template = [], ChatTemplate(TEMPLATE)
    with Rival("reference", "-m", "benchmarks.templates", "transformers") as transformers:
        for name, (messages, tool_list, published_ms) in PROMPTS.items():
            variables = {"messages": messages, "tools": tool_list, "add_generation_prompt": True}
            uncached, cached = partial(compiled_anew, **variables), partial(template.render, **variables)
            rounds = []
            for _ in range(ROUNDS):
                theirs = transformers.ask(prompt=name)
                assert theirs["text"] == cached() == uncached()
                rounds.append((mean_ms(uncached, CALLS // 10), mean_ms(cached), theirs["ms"]))
            rows.append([name, *(f"{statistics.mean(times):.3f}" for times in zip(*rounds, strict=True)), published_ms])
    print(machine(), "\n")
    print_table(["prompt", "uncached, ms", "cached, ms", "transformers, ms", "OpenVINO GenAI reports, ms"], rows)


if __name__ == "__main__":
    serve_transformers() if sys.argv[1:] == ["transformers"] else main()
