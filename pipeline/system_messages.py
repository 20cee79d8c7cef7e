"""System messages that a chat template would drop. Qwen3-VL's, for one, writes only a leading one."""

import secrets
from collections.abc import Callable
from typing import Any

from ..configs.errors import RequestError

History = list[dict[str, Any]]  # messages as a template gets them, in which a developer's has the role `system`
Render = Callable[[History], str]

# Digits pass through whatever a template does to case or quoting, and no request can hold these by design.
_MARK = f"{secrets.randbits(96):030}"


def keep_system_messages(history: History, render: Render, continues_last: bool) -> History:
    """`history` itself if the template writes all of its system messages, and else with them joined at its start."""
    if (dropped := _first_dropped(history, render)) is None:
        return history
    fault = f"messages.{dropped}: the chat template would drop text of this system or developer message"
    system = [message for message in history if message["role"] == "system"]
    has_media = any(part["type"] != "text" for message in system for part in message["content"])
    if has_media or (continues_last and history[-1]["role"] == "system"):  # Moving these would change their meaning.
        raise RequestError(f"{fault}: put its text in the first message", code="template_error")
    text = "\n\n".join("".join(part["text"] for part in message["content"]) for message in system)
    joined = [system[0] | {"content": [{"type": "text", "text": text}]}]
    joined += [message for message in history if message["role"] != "system"]
    if _first_dropped(joined, render) is not None:
        raise RequestError(f"{fault}: put its text in a user message", code="template_error")
    return joined


def _first_dropped(history: History, render: Render) -> int | None:
    """Marks the end of each system text, since the same words may stand elsewhere in the prompt."""
    owners: list[int] = []  # for each mark, the index of its message

    def marked(part: dict[str, str], index: int) -> dict[str, str]:
        if not part.get("text", "").strip():
            return part
        owners.append(index)
        return part | {"text": f"{part['text']}{_MARK}{len(owners) - 1:09}"}

    probe = [
        message | {"content": [marked(part, index) for part in message["content"]]}
        if message["role"] == "system"
        else message
        for index, message in enumerate(history)
    ]
    written = {after[:9] for after in render(probe).split(_MARK)[1:]} if owners else set()
    return next((index for number, index in enumerate(owners) if f"{number:09}" not in written), None)
