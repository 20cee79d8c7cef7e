"""What is asked of a page, and what its reply says."""

import re
from collections import Counter
from typing import NamedTuple

from ...pipeline.responses import Json
from ..answers import error_of
from ..questions import Question
from ..rows import Row
from .elements import Element, Parser
from .tags import as_element, body_of, closed, is_doctags, without_torn_tag

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
DEFAULT_MAX_TOKENS = 7000  # what that model's context holds beside a page of the most tiles

# How a page that loops is read again, in turn. A penalty also bends what a page really repeats, so it comes last.
RETRIES: tuple[Json, ...] = ({"temperature": 0.4, "min_p": 0.1, "seed": 1}, {"repetition_penalty": 1.15})

_LOOPS = {"max_pattern_size": 512, "min_count": 8, "doctags": True}
_FAULTS = {"length": "was cut at the token limit", "repetition": "was stopped in a loop"}  # by the finish reason


class PageQuestion(Question):
    text: str = "Convert this page to docling."
    sampling: Json = {}  # noqa: RUF012 (pydantic copies it)

    def _goal(self) -> Json:
        goal = {"max_tokens": self.max_tokens, "skip_special_tokens": False, "repetition_detection": _LOOPS}
        return goal | self.sampling


class Page(NamedTuple):
    name: str  # as a message shows it
    number: int  # in its document
    elements: str = ""  # as DocTags, each closed
    fault: str | None = None  # why they are not the whole page
    has_failed: bool = False  # It got no answer.

    @classmethod
    def read(cls, row: Row, reply: Json) -> "Page":
        page = cls(row.name, row.page or 1)
        if error := error_of(row, reply):
            return page._replace(fault=f"could not be read: {error}", has_failed=True)
        choice = reply["response"]["body"]["choices"][0]
        text = choice["message"]["content"][: choice.get("repeats_from")]
        fault = _FAULTS.get(choice["finish_reason"])
        if text.strip() and not is_doctags(text):
            return page._replace(elements=as_element(text), fault=fault or "was not answered in DocTags")
        return page._replace(elements=closed(body_of(without_torn_tag(text) if fault else text)), fault=fault)

    @property
    def doctags(self) -> str:
        """With its fault, so that whoever has only the file sees what it lacks."""
        return self.elements + (as_element(f"[Page {self.number} {self.fault}]") if self.fault else "")

    @property
    def has_looped(self) -> bool:
        return self.fault == _FAULTS["repetition"]

    def parse(self) -> Element:
        return Parser(self.doctags).root

    def mends(self, looped: "Page") -> bool:
        """A retry can leave the loop by ending the page early, and would then pass for the whole page."""
        before, now = (words_in(Parser(page.elements).root.text) for page in (looped, self))
        return not self.fault and len(now) >= 0.9 * len(before)


def words_in(text: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W_]+", text))
