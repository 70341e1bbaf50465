"""How nextok speaks to its user: one exception, and a logger for notices."""

import logging

notices = logging.getLogger("nextok")


class NextokError(Exception):
    """A failure that input caused. The message names the cause and the remedy."""


class ModelFault(NextokError):
    """The model failed on a request that was in order."""
