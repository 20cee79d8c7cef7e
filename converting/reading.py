"""What is asked of a page, and what its row says."""

from typing import NamedTuple

from ..asking.items import Item
from ..asking.questions import Question
from ..pipeline.responses import Json
from .doctags import as_element, body_of, closed, is_doctags

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
DEFAULT_MAX_TOKENS = 7000  # what that model's context holds beside a page of the most tiles

_LOOPS = {"max_pattern_size": 512, "min_count": 8, "doctags": True}


class PageQuestion(Question):
    text: str = "Convert this page to docling."

    def _goal(self) -> Json:
        return {"max_tokens": self.max_tokens, "skip_special_tokens": False, "repetition_detection": _LOOPS}


class Page(NamedTuple):
    name: str  # as a message shows it
    number: int  # in its document
    elements: str = ""  # as DocTags, each closed
    fault: str | None = None  # why they are not the whole page
    has_failed: bool = False  # It got no answer.

    @classmethod
    def read(cls, item: Item, row: Json, error: str | None) -> "Page":
        page = cls(item.name, item.page or 1)
        if error:
            return page._replace(fault=f"could not be read: {error}", has_failed=True)
        choice = row["response"]["body"]["choices"][0]
        text = choice["message"]["content"][: choice.get("repeats_from")]
        faults = {"length": "was cut at the token limit", "repetition": "was stopped in a loop"}
        fault = faults.get(choice["finish_reason"])
        if text.strip() and not is_doctags(text):
            return page._replace(elements=as_element(text), fault=fault or "was not answered in DocTags")
        return page._replace(elements=closed(body_of(text)), fault=fault)

    @property
    def doctags(self) -> str:
        """With its fault, so that whoever has only the file sees what it lacks."""
        return self.elements + (as_element(f"[Page {self.number} {self.fault}]") if self.fault else "")
