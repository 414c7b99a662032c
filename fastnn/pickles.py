"""A pickle of anything of fastnn's holds plain state, and names one function: `fastnn._restore`.

Plain state is numbers, text, lists, dicts, NumPy arrays, other public objects, and whatever is the
user's own. No private name is in it, so any file or class may be renamed.
"""

import dataclasses
import pkgutil
from typing import Any, Self

from fastnn import migration

VERSION = 1  # of all states. `migration` brings older ones up to it
PlainState = dict[str, Any]


def _restore(kind: str | type, version: int, state: PlainState) -> Any:
    """`kind` is a public name, such as "fastnn:Linear", or a user's subclass."""
    if version > VERSION:
        raise ValueError(
            f"this pickle has version {version}, and this fastnn reads up to {VERSION}; "
            "it needs a newer fastnn"
        )
    cls: Any = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
    return cls._from_plain(state)


_restore.__module__ = "fastnn"


class Picklable:
    """The base of public classes. By default, the state is the attributes."""

    _public_module = "fastnn"  # where users import the class from

    def _plain(self) -> PlainState:
        return dict(vars(self))

    def _set_plain(self, state: PlainState) -> None:
        """A field that is newer than the state gets its default."""
        described: Any = self
        for field in dataclasses.fields(described) if dataclasses.is_dataclass(described) else ():
            if field.default_factory is not dataclasses.MISSING:
                vars(self)[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                vars(self)[field.name] = field.default
        vars(self).update(state)

    @classmethod
    def _from_plain(cls, state: PlainState) -> Self:
        self = object.__new__(cls)
        self._set_plain(state)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        own = cls.__module__.startswith("fastnn.")
        kind = f"{self._public_module}:{cls.__name__}" if own else cls
        return _restore, (kind, VERSION, self._plain())

    def __setstate__(self, saved: Any) -> None:
        """Only pickles from 0.2.0 come this way."""
        self._set_plain(migration.plain_state(self, saved))
