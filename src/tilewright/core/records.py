"""Checks a YAML document against a pydantic model, and words each complaint with its line and nearest spelling."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tilewright.core.diagnostics import Problem, TilewrightError, suggest
from tilewright.core.documents import Items, Table, parse_scalar

_MOST_PROBLEMS = 20


def normal(key: str) -> str:
    return key.lower().replace("-", "_")


class _Complaint(ValueError):
    """Carries our own problems through pydantic."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(problems[0].what)
        self.problems = problems


class Record(BaseModel):
    """A section of a file. Its keys and fixed words may have any letter case, and hyphens for underscores."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        fields: dict[str, Any] = {}
        problems = []
        for key, value in data.items():
            where, name = data.at(key) if isinstance(data, Table) else "", normal(key)
            if name not in cls.model_fields:
                problems.append(Problem(f"unknown key {key!r}", where, suggest(name, cls.model_fields)))
            elif name in fields:
                problems.append(Problem(f"{name!r} is given twice", where, "Remove one."))
            elif value is not None:
                fields[name] = _as_meant(value, cls.model_fields[name].annotation)
        if problems:
            raise _Complaint(*problems)
        return fields


def _as_meant(value: Any, annotation: Any) -> Any:
    """A fixed word in lower case, and a number without its quotes."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated or (origin in (Union, UnionType) and parts[1:] == (NoneType,)):
        return _as_meant(value, parts[0])
    if origin is dict and isinstance(value, Mapping):
        meant = {key: _as_meant(item, parts[1]) for key, item in value.items()}
        return value if meant == value else meant
    if isinstance(value, str) and origin is Literal and isinstance(parts[0], str):
        return value.lower()
    if isinstance(value, str) and (origin is Literal or annotation in (int, float)):
        return number if isinstance(number := parse_scalar(value.strip()), int | float) else value
    return value


def checked(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`parse` as a pydantic validator."""

    def validator(value: Any) -> Any:
        try:
            parse(value)
        except TilewrightError as error:
            raise _Complaint(*error.problems) from None
        return value

    return validator


def place(document: Any, *path: str | int) -> str:
    """The file and line of the deepest value on `path` that exists, however its keys are spelt."""
    where = str(getattr(document, "where", ""))
    for step in path:
        if isinstance(document, Table):
            if keys := [key for key in document if key == step] or [key for key in document if normal(key) == step]:
                where, document = document.at(keys[0]), document[keys[0]]
        elif isinstance(document, Items) and isinstance(step, int) and step < len(document):
            where, document = document.places[step], document[step]
    return where


R = TypeVar("R", bound=Record)


def validate(model: type[R], document: Table, docs: str = "") -> R:
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        problems = [problem for error in failure.errors() for problem in _problems(error, document, docs)]
        raise TilewrightError(list(dict.fromkeys(problems))[:_MOST_PROBLEMS]) from None


def check_version(document: Table, what: str, supported: int) -> None:
    """Comes before any other check, since a file of another version may have other keys."""
    version = next((value for key, value in document.items() if normal(key) == "version"), supported)
    if version not in (supported, str(supported)) or isinstance(version, bool):
        remedy = f"This release of Tilewright reads version {supported}."
        raise TilewrightError(f"this {what} has version {str(version)[:20]}", place(document, "version"), remedy)


def _problems(error: Any, document: Table, docs: str) -> list[Problem]:
    where = place(document, *error["loc"])
    key = next((step for step in reversed(error["loc"]) if isinstance(step, str)), "the file")
    context, given = error.get("ctx", {}), str(error["input"])[:60]
    if isinstance(complaint := context.get("error"), _Complaint):
        return [Problem(p.what, p.where or where, p.remedy, docs) for p in complaint.problems]
    match error["type"]:
        case "missing" if isinstance(error["loc"][-1], str):
            return [Problem(f"the key {key!r} is missing", where, "Add it.", docs)]
        case "literal_error" if choices := re.findall(r"'([^']*)'", context["expected"]):
            return [Problem(f"{key} cannot be {given!r}", where, suggest(given, choices), docs)]
        case "model_type" | "dict_type":
            return [Problem(f"{key} needs keys and values, not {given!r}", where, docs=docs)]
        case "less_than_equal":
            return [Problem(f"{key} is {given}, over the limit of {context['le']:,}", where, docs=docs)]
        case "too_long":
            return [Problem(f"{key} is over the limit of {context['max_length']:,} items", where, docs=docs)]
        case "recursion_loop":
            return [Problem("the nesting is over the limit of 64 nodes", where, docs=docs)]
    message = re.sub(r"^(Input|Value error,|String|List) ", "", error["msg"])
    return [Problem(f"{key} {message} (it is {given!r})", where, docs=docs)]
