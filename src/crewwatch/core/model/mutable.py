"""The base of the classes that the fold changes in place."""

from msgspec import Struct


class Mutable(Struct, gc=False):
    """Its instances must form no cycle of references, since the garbage collector does not see them.

    A dataclass would do, but fifty of them add a tenth to the start of every command.
    """
