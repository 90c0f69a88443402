"""Text from a file or an argument stays text when it is printed."""


def one_line(text: object) -> str:
    """With line breaks and other control characters spelt out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
