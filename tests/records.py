"""Edits a JSON record, one field at a time."""

import json

MARKUP = "\"'></title></pre><x-tag x-attribute=1>\x1b[2J"


def _fields(value, at=()):
    """Every path into a record, through the first item of each list. Settings are shown whole, so they count as one."""
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*at, key)
        if key != "init_args":
            yield from _fields(item, (*at, key))


def edits(record, values):
    """Each field's path, with the record's text after one of the values has taken that field's place."""
    text = json.dumps(record)
    for field in _fields(record):
        for value in values:
            holder = edited = json.loads(text)
            for key in field[:-1]:
                holder = holder[key]
            holder[field[-1]] = value
            yield field, json.dumps(edited)
