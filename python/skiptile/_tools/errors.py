"""How the commands report what went wrong."""


class UsageError(Exception):
    """A problem that the user can fix. It is printed as one line, with no traceback."""


def summarize(error: Exception) -> str:
    """One line about `error`, short enough for a table."""
    first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0]
    return f"{type(error).__name__}: {first_sentence}"
