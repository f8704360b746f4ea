import re

FLAGS = ["--seed", 1, "--max-tokens", 6]


def test_each_turn_sees_the_earlier_ones_until_they_are_cleared(samedraw, backend):
    result = samedraw("chat", *FLAGS, stdin="hello\n\nagain\n/clear\nhello\n")
    first, second, third = (request.prompt for request in backend.submitted[-3:])
    answers = result.out.splitlines()
    assert result.status == 0 and answers[0] == answers[2] != answers[1]
    assert second[: len(first)] == first == third and len(second) > len(first) + len("again")


def test_accepted_drafts_are_coloured_and_the_speed_is_shown(samedraw):
    flags = ["--seed", 1, "--max-tokens", 150]
    plain, colored = (samedraw("chat", *flags, color, stdin="hello\n") for color in ("--no-color", "--color"))
    assert re.fullmatch(r"((\x1b\[32m[a-z]\x1b\[0m){2}[a-z]){50}\n", colored.out)
    assert re.sub(r"\x1b\[\d+m", "", colored.out) == plain.out
    assert "tokens/s" in colored.err


def test_a_refused_turn_is_left_out_and_the_chat_goes_on(samedraw):
    result = samedraw("chat", *FLAGS, stdin="x" * 300 + "\nhello\n")
    assert result.status == 1 and "samedraw: " in result.err
    assert result.out == samedraw("chat", *FLAGS, stdin="hello\n").out


def test_input_in_another_encoding_is_named(samedraw):
    result = samedraw("chat", *FLAGS, stdin="caf\udce9\n")
    assert result.status == 1 and "standard input is not UTF-8" in result.err
