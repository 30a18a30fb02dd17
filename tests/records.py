"""Compares JSON records, and edits them one field at a time."""

import json
import re

from neurobust.report.charts import Chart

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


def is_escaped(page):
    """Whether `MARKUP` opens no tag and ends no attribute. In a chart's text, quotes may stay as they are."""
    return "<x-" not in page and MARKUP[:2] not in re.sub("[^<>]*</text>", "", page)


def holds(record, earlier):
    """Whether every field of the earlier record is still there, with its value."""
    if isinstance(earlier, dict):
        return all(key in record and holds(record[key], value) for key, value in earlier.items())
    if isinstance(earlier, list):
        return len(record) == len(earlier) and all(map(holds, record, earlier))
    return record == earlier


def draw_each_chart_once(monkeypatch):
    """Most edits change no chart, and drawing takes far longer than the rest of a page."""
    draw, drawn = Chart.__html__, {}

    def once(chart):
        key = repr([chart.title, chart.label, [points for _, points in chart.series]])
        return drawn.get(key) or drawn.setdefault(key, draw(chart))

    monkeypatch.setattr(Chart, "__html__", once)
