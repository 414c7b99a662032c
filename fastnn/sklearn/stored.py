"""The private parts of a fitted estimator, as the plain data that its pickle holds."""

from typing import Self

from fastnn.pickles import PlainState


class Stored:
    """By default, the state is the attributes. To rename one is to change the pickles' version."""

    def plain(self) -> PlainState:
        return dict(vars(self))

    @classmethod
    def from_plain(cls, state: PlainState) -> Self:
        self = object.__new__(cls)
        vars(self).update(state)
        return self
