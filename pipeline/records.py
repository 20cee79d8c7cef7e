"""What all parts of a request body have in common. A field that is not listed is refused, so none is ignored."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

_MAX_FIELDS = 200
_MAX_LABEL_CHARACTERS = 4096

Text = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(max_length=_MAX_LABEL_CHARACTERS)]
Whole = Annotated[int, Field(strict=False)]  # 10.0 and "10" too, as vLLM takes them and data frames write them
Flag = Annotated[bool, Field(strict=False)]
Number = Annotated[float, Field(strict=False, allow_inf_nan=False)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    # Fields that cannot change the answer, and fields that cannot as long as they have these values.
    harmless: ClassVar[frozenset[str]] = frozenset()
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("should be a JSON object")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.harmless and value not in cls.neutral.get(name, ())
        }
