"""Text from a server or a file must not drive the terminal."""


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(text.split()))
