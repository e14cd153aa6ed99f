"""Add to the record of version 1 of the format: `python -m tests.storage.record`.

It writes the files that are missing, and lists new classes and fields. It takes nothing away.
"""

import dataclasses
import json
import re
import typing
from pathlib import Path

import jaxhmm as jh
from jaxhmm.storage.classes import field_names, is_record, known_classes, name_of
from jaxhmm.storage.encoding import Encoder, Place
from tests.storage import specimens

FOLDER = Path(__file__).parent / "version_1"
FIELDS, EXPECTED = FOLDER / "fields.json", FOLDER / "expected.json"
FILES = {"without_data.jaxhmm": False, "with_data.jaxhmm": True}


def _types_in(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _types_in(argument)


def saved_fields():
    """Of the classes that a fit's annotations lead to, and those in the specimens."""
    known = {name: cls for name, cls in known_classes().items() if is_record(cls)}
    models = [Encoder().encode(build(), Place()) for build in specimens.MODELS.values()]
    named = re.findall(r'"class": "(.*?)"', json.dumps(models))
    left, found = [jh.Fit, *(known[name] for name in named)], {}
    while left:
        cls = left.pop()
        if name_of(cls) in found:
            continue
        found[name_of(cls)] = list(field_names(cls))
        is_tuple = not dataclasses.is_dataclass(cls)
        hints = cls.__annotations__ if is_tuple else {f: f.type for f in dataclasses.fields(cls)}
        bases = {x for hint in hints.values() for x in _types_in(hint) if isinstance(x, type)}
        own = tuple(bases & set(known.values()))
        # A step is an operator as the engine has laid it out.
        left += [
            x for x in known.values() if issubclass(x, own) and not issubclass(x, jh.AbstractStep)
        ]
    return {name: fields for name, fields in sorted(found.items()) if ".Abstract" not in name}


def results(fit):
    """Some rows lack a level and span less than the fitted ones."""
    rows = specimens.table().query("soil != 'clay' and abs(depth) < 1").head(6)
    band, table = fit.predict("x.mean", rows), fit.estimates()
    return {
        "rows": rows.to_dict("list"),
        "mean": band.estimate.tolist(),
        "se of the mean": band.se.tolist(),
        "score": fit.score(rows),
        "estimates": table["estimate"].to_dict(),
        "errors": table["se"].to_dict(),
        "aic": fit.aic,
        "path": "".join(map(str, fit.viterbi())),
    }


def main():
    FOLDER.mkdir(exist_ok=True)
    fields = json.loads(FIELDS.read_text()) if FIELDS.exists() else {}
    for name, own in saved_fields().items():
        fields[name] = list(dict.fromkeys(fields.get(name, []) + own))
    lines = [f"{json.dumps(name)}: {json.dumps(fields[name])}" for name in sorted(fields)]
    FIELDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if not EXPECTED.exists():
        fit = specimens.regression_fit()
        for name, include_data in FILES.items():
            fit.save(FOLDER / name, include_data=include_data)
        EXPECTED.write_text(json.dumps(results(fit)) + "\n")


if __name__ == "__main__":
    main()
