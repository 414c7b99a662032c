"""The private parts of a fitted estimator, as the plain data that its pickle holds."""

from typing import Any, ClassVar, Self

from fastnn.pickles import PlainState


class Stored:
    """The state is the attributes, so to rename one is to change the version of pickles."""

    parts: ClassVar[dict[str, Any]] = {}  # attributes that are `Stored` or None, and their classes

    def plain(self) -> PlainState:
        return with_plain_parts(vars(self), self.parts)

    @classmethod
    def from_plain(cls, state: PlainState) -> Self:
        self = object.__new__(cls)
        vars(self).update(with_live_parts(state, cls.parts))
        return self

    def replaced(self, **changes: Any) -> Self:
        """A copy that shares the other attributes."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other


def with_plain_parts(state: PlainState, parts: dict[str, Any]) -> PlainState:
    return state | {name: state[name].plain() for name in parts if state.get(name)}


def with_live_parts(state: PlainState, parts: dict[str, Any]) -> PlainState:
    return state | {k: cls.from_plain(state[k]) for k, cls in parts.items() if state.get(k)}
