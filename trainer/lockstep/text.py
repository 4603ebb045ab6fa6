"""Shortens text for a status or a log. It needs only the standard library."""


def shortened(text: str, first: int = 400, last: int = 600) -> str:
    """Keeps both ends: an error has its type at the start, and often its cause at the end."""
    if (cut := len(text) - first - last) < 100:
        return text
    return f"{text[:first]} [{cut} characters left out] {text[-last:]}"
