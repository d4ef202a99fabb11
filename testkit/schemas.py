"""Varied JSON schemas, most of them as Pydantic writes them."""

import datetime
import enum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Word = Annotated[str, Field(max_length=24)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=120)
    nickname: str | None = None


class Size(enum.StrEnum):
    SMALL, LARGE = "small", "large"


class Item(Closed):
    product: Word
    size: Size
    count: int = Field(gt=0, lt=100)


class Order(Closed):
    items: list[Item] = Field(min_length=1, max_length=3)
    gift: bool = False
    note: Word | None = None


class Tree(Closed):
    label: Word
    children: list["Tree"] = Field(default=[], max_length=1)


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    tricks: list[Word] = Field(max_length=3)


class Owner(Closed):
    name: Word
    pet: Cat | Dog = Field(discriminator="kind")


class Event(Closed):
    title: str
    day: datetime.date
    code: str = Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")
    place: tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]


SCHEMAS = {model.__name__.lower(): model.model_json_schema() for model in (Person, Order, Tree, Owner, Event)}
SCHEMAS |= {
    "scores": {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 4},
    "colours": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 6},
    "object": {"type": "object"},
}
