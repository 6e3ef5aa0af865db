"""The exceptions. The native module raises each with its message, kind and rank."""

from collections import defaultdict


class Error(Exception):
    """Any failure that the library reports. The message names the peer, the numbers and the remedy."""

    @property
    def kind(self) -> str:
        """The name of the `ErrorKind` in Rust, which may be finer than the class."""
        return str(self.args[1]) if len(self.args) == 3 else type(self).__name__

    @property
    def rank(self) -> int | None:
        """The peer that this is about, if it is about one."""
        rank = self.args[2] if len(self.args) == 3 else None
        return rank if isinstance(rank, int) else None

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class PeerLost(Error):
    """The peer died, was disconnected, or left without closing."""


class Closed(Error):
    """This side or the peer has closed, or the handle was inherited through `fork`."""


class Refused(Error):
    """Nothing listens at the address, or the listener has refused the connection."""


class Revoked(Error):
    """The region was revoked, or the token never named one."""


class TimedOut(Error):
    """The deadline of a call has passed."""


class Cancelled(Error):
    """The operation was cancelled, here or by the sender of its message."""


class Limit(Error):
    """A heap, a pool, a queue or the system is at its limit."""


class InvalidInput(Error, ValueError):
    """An argument or a setting cannot be used, or memory that must be written is read-only."""


class Mismatch(Error, TypeError):
    """A dtype, a length or a collective is not the one that the operation or the peer has."""


class OutOfBounds(Error, IndexError):
    """A range, a page or a rank lies outside what it indexes."""


BY_KIND: dict[str, type[Error]] = defaultdict(
    lambda: Error,
    {cls.__name__: cls for cls in Error.__subclasses__()},
    OutOfMemory=Limit,
    QueueFull=Limit,
    ReadOnly=InvalidInput,
    TooLarge=Limit,
)

for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "rma_async"
