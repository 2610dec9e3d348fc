"""The exceptions. Those that the C++ library raises keep its message."""


class Error(Exception):
    """The base of Shardwright's exceptions."""


class InvalidInputError(Error, ValueError):
    """A config, plan, checkpoint, batch or argument is wrong. A model that refused a batch serves the next."""


class NoPlanError(Error):
    """No plan fits. The message gives the cause, and changes after which one does."""


class UnavailableError(Error, RuntimeError):
    """The machine lacks something: memory, a device, a peer, or room on a disk."""


class OutOfMemoryError(UnavailableError, MemoryError):
    """It is also what Python raises for this."""


class StateDictError(InvalidInputError, RuntimeError):
    """It is also what PyTorch's `load_state_dict` raises."""


class WrongTypeError(InvalidInputError, TypeError):
    """It is also what Python raises for an argument of the wrong type."""


for _error in (Error, InvalidInputError, NoPlanError, UnavailableError):
    _error.__module__ = "shardwright"  # As tracebacks should name them.
