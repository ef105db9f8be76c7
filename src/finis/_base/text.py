"""Text from a cluster, made safe to show."""


def printable(text: str) -> str:
    """One line in which escape sequences, line breaks and invisible characters are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
