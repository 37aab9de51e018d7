"""A model whose large fields are read only when something looks at them."""

from typing import TYPE_CHECKING, Any, Protocol, Self

from pydantic import BaseModel, PrivateAttr, SerializerFunctionWrapHandler, model_serializer

from rollyard.schemas.base import Reply


class Source(Protocol):
    def read(self, name: str) -> Any:
        """A new copy of the field's value."""


class Deferring(Reply):
    # A deferred field is absent from `__dict__`. Once it is read as an attribute it stays there, so that edits to it
    # last. Pydantic dumps, compares, prints and iterates over `__dict__` itself, so those are given a whole copy.
    # Copies and pickles take `_source` along, and stay small.

    _source: Source | None = PrivateAttr(None)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in type(self).model_fields and (source := source_of(self, name)):
                return self.__dict__.setdefault(name, source.read(name))
            return super().__getattr__(name)

    # With a return type, pydantic would describe that in place of the model.
    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return handler(self._whole())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Deferring):
            return NotImplemented
        return type(self) is type(other) and self._whole().__dict__ == other._whole().__dict__

    def __iter__(self) -> Any:
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    def __repr_args__(self) -> Any:
        return BaseModel.__repr_args__(self._whole())

    def _whole(self) -> Self:
        if _source(self) is None:
            return self
        whole = self.model_copy()
        # Pydantic writes the fields in the order of `__dict__`.
        whole.__dict__ = {name: peek(self, name) for name in type(self).model_fields}
        return whole


def defer(model: Deferring, names: set[str], source: Source) -> None:
    for name in names:
        del model.__dict__[name]
    model.model_fields_set.update(names)
    model._source = source


def source_of(model: Deferring, name: str) -> Source | None:
    """None once the field has been read or set, since it may then differ from what the source holds."""
    return None if name in model.__dict__ else _source(model)


def peek(model: Deferring, name: str) -> Any:
    """A field's value, which the model does not keep if it was deferred. Not to be changed."""
    source = source_of(model, name)
    return source.read(name) if source else getattr(model, name)


def _source(model: Deferring) -> Source | None:
    # Several times faster than the attribute. A pickle from a version that deferred nothing has no private values.
    return (model.__pydantic_private__ or {}).get("_source")
