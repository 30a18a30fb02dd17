"""Builds reports without running attacks, compares JSON records, and edits them one field at a time."""

import json
import re

import numpy as np
import torch

from neurobust import Report
from neurobust.report import record
from neurobust.report.charts import Drawing, as_png

MARKUP = "\"'></title></pre><x-tag x-attribute=1>\x1b[2J"


def attack(name, left, images=100, access="white-box"):
    spent = {"forward": 2000, "backward": 1000, "seconds": 1.5}
    settings, accuracy = {"class_path": "neurobust.attacks.PGD", "init_args": {}}, record.Estimate.of(left, images)
    return record.AttackResult(
        name=name, access=access, settings=settings, images=images, accuracy=accuracy, logged_accuracy=None, **spent
    )


def curve(points, images=100):
    return [record.Point(at=at, accuracy=record.Estimate.of(share, images)) for at, share in points.items()]


def example(index=0):
    image, classes = as_png(torch.rand(3, 8, 8)), {"label": "cat", "clean_class": "cat", "attacked_class": "dog"}
    return record.Example(
        index=index, size=8 / 255, scale=255 / 16, clean=image, attacked=image, difference=image, **classes
    )


def shares(right, images=100):
    """So many images that stay right, and then the others."""
    return [1.0] * right + [0.0] * (images - right)


def built(name="net", correct=(1, 0), suite="audit", eps=8, weights=None, threat=(), columns=(), classes=2, **fields):
    """A report on a model with these shares of right draws, at a budget of `eps`/255. `fields` replace the record's."""
    count, robust = len(correct), float(np.mean(correct))
    threat = record.Budget(**{"norm": "linf", "eps": eps / 255, "text": f"Linf {eps}/255", **dict(threat)})
    names, labels = [f"class {k}" for k in range(classes)], [k % classes for k in range(count)]
    unknown = dict.fromkeys(["checkpoint", "training_seed", "training_cost", "behaviour", "weights_in_use"])
    model = {"settings": {}, "weights": weights or name, "random": bool(set(correct) - {0, 1}), "averaged_draws": 1}
    rows = {"index": list(range(count)), "source": [None] * count, "label": labels, "clean_prediction": labels}
    rows |= {"adversarial_prediction": labels, "correct": list(correct), "margin": [0.5] * count}
    rows |= {"distance": [threat.eps] * count, "attack": ["PGD"] * count, **dict(columns)}
    machine = {"command": None, "device": "cpu (x86_64)", "dtype": "float32", "batch_size": 128, "processes": 1}
    usual = {
        "name": name,
        "group": repr([name, suite, threat, count]),
        "model": unknown | model,
        "data": {"name": "CIFAR-10", "split": "test", "images": count},
        "class_names": names,
        "threat": threat,
        "suite": suite,
        "effort": 1,
        "seed": 0,
        "draws": 20,
        "unlabelled": 0,
        "findings": [],
        "notes": [],
        "accuracy": {"expected": {"clean": record.Estimate.of(1, count), "robust": record.Estimate.of(robust, count)}},
        "attacks": [] if suite == "custom" else [attack("PGD", robust, count)],
        "probe": {"agreement": 1},
        "cost": {"forward": 3000, "backward": 1000, "seconds": 2},
        "curves": {"eps": [], "steps": [], "noise": []} | fields.pop("curves", {}),
        "per_class": [
            {"name": names[k], "images": len(own), "clean": 1, "robust": np.mean(own)}
            for k in range(classes)
            if (own := list(correct)[k::classes])
        ],
        "gallery": [],
        "staged": suite == "audit",
        "environment": machine | {"versions": {"torch": "2.14.1"}},
        "images_digest": f"the first {count}",
        "per_image": rows,
    }
    return Report(record.Evaluation(**usual | fields))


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
    draw, drawn = Drawing.files, {}

    def once(chart, *formats, **settings):
        key = repr([chart, formats, settings])
        return drawn.get(key) or drawn.setdefault(key, draw(chart, *formats, **settings))

    monkeypatch.setattr(Drawing, "files", once)


def draw_no_charts(monkeypatch):
    monkeypatch.setattr(Drawing, "files", lambda chart, *formats, **settings: {"svg": b"<svg></svg>"})
