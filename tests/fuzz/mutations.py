"""Small random changes to bytes, text and Protocol Buffers messages. `rng` is a `random.Random`."""

import re

INTEGERS = (-(2**62), -(2**31), -3, -1, 0, 0, 1, 1, 2, 3, 5, 7, 16, 255, 1000, 2**16, 2**31 - 1, 2**33, 2**62)
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan"))
_NUMBERS = (
    *map(str, INTEGERS),
    "0.5",
    "1e-300",
    "1e400",
    "nan",
    "0x10",
    "1_0",
    "9" * 30,
    "9" * 5000,
    "\u0663",
    "\u00b2",
)
_WORDS = (
    "null",
    "true",
    "[]",
    "{}",
    "[[]]",
    "[1, x]",
    "{a: 1}",
    "''",
    "?",
    "*a",
    "&a",
    "!x",
    "\u00e9",
    "\0",
    "a b",
    "<<",
)
_SIGNS = "+-*/%()[]{},:=<>#'\"|.\t\n "
_TOKEN = re.compile(r"[A-Za-z_][\w-]*|\d+(?:\.\d+)?|\S")


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Headers come first, and are where most of the reading happens.
        start = rng.randrange(min(len(data), rng.choice([128, len(data)])) + 1)
        match rng.randrange(8):
            case 0:
                del data[start : start + rng.choice([1, 4, 50, len(data)])]
            case 1:
                data[start:start] = data[rng.randrange(len(data) + 1) :][: rng.randint(1, 40)]
            case _:
                data[start : start + 1] = [rng.choice([0, 1, 2, 7, 16, 57, 65, 127, 255, rng.randrange(256)])]
    return bytes(data)


def mutate_text(text, rng, other=""):
    """`other` is a text of the same kind, to borrow words and lines from."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        text = (_change_line if rng.random() < 0.35 else _change_token)(text, rng, other or text)
    return text


def _change_token(text, rng, other):
    tokens = list(_TOKEN.finditer(text))
    numbers = [token for token in tokens if token[0][0].isdigit()]
    if not tokens:
        return other
    if numbers and rng.random() < 0.4:
        token, new = rng.choice(numbers), rng.choice([rng.choice(_NUMBERS), str(rng.randrange(10))])
    else:
        token = rng.choice(tokens)
        alike = [x for x in _TOKEN.findall(rng.choice([text, other])) if x[0].isalpha() == token[0][0].isalpha()]
        new = rng.choice(rng.choice([alike or [""]] * 4 + [_WORDS, _NUMBERS, _SIGNS, [""], [token[0] * 300]]))
    return text[: token.start()] + new + text[token.end() :]


def _change_line(text, rng, other):
    lines = text.split("\n")
    position = rng.randrange(len(lines))
    line, end = lines[position], position + 1
    while end < len(lines) and _indent(lines[end]) > _indent(line):
        end += 1
    match rng.randrange(7):
        case 0:
            del lines[position:end]
        case 1:
            lines[position:position] = lines[position:end] * rng.choice([1, 1, 1, 30])
        case 2:
            lines[position] = rng.choice(["  " + line, line[2:], line[: len(line) // 2]])
        case 3:
            lines.insert(position, " " * _indent(line) + rng.choice(other.split("\n")).lstrip())
        case 4:
            lines.insert(rng.randrange(len(lines)), lines.pop(position))
        case _:
            lines[position:end] = [f"{line.partition(':')[0]}: {rng.choice(_WORDS + _NUMBERS)}"]
    return "\n".join(lines)


def _indent(line):
    return len(line) - len(line.lstrip())


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for part in value if field.is_repeated else [value]:
                yield from _messages(part)


def mutate_message(root, rng, words=()):
    """Changes one field anywhere in `root`. Text becomes one of `words`, or other text from the message."""
    messages = list(_messages(root))
    words = ["", *words, *(x.name for x in messages if hasattr(x, "name"))]
    message = rng.choice(messages)
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.type == field.TYPE_MESSAGE:
        if field.is_repeated and value and rng.random() < 0.5:
            del value[rng.randrange(len(value))]
        else:
            copy = rng.choice([x for x in messages if field.message_type == x.DESCRIPTOR] or [None])
            contents = copy.SerializeToString() if copy else b""
            (value.add() if field.is_repeated else value).ParseFromString(contents)
    elif field.is_repeated:
        position = rng.randrange(len(value) + 1)
        value[:] = [*value[:position], *[_scalar(field, b"", rng, words)] * rng.randrange(3), *value[position + 1 :]]
    else:
        setattr(message, field.name, _scalar(field, value, rng, words))


def _scalar(field, old, rng, words):
    match field.type:
        case field.TYPE_STRING:
            return rng.choice(words)
        case field.TYPE_BYTES:
            return mutate_bytes(old, rng)
        case field.TYPE_FLOAT | field.TYPE_DOUBLE:
            return rng.choice(FLOATS)
        case field.TYPE_ENUM:
            return rng.choice(field.enum_type.values).number
        case field.TYPE_INT64:
            return rng.choice(INTEGERS)
    return rng.randrange(30)
