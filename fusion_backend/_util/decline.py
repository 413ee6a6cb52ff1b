"""Declining with a reason, as patterns, converters and lowerings all do."""


class Decline(Exception):
    """What was offered cannot be taken. The message is the reason that the report shows."""


def require(condition: object, reason: str) -> None:
    """Decline with `reason` unless `condition` holds."""
    if not condition:
        raise Decline(reason)
