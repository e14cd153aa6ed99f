"""Files that are not what fit.save wrote, or that would run code."""

import json
import pickle
import zipfile

import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.storage import encoding
from jaxhmm.storage.formulas import unsafe_part
from tests.storage import specimens


def with_formula(formula):
    return jh.HMM(1, {"x": jh.Normal(jh.param(0.0, formula=formula), 1.0)})


@pytest.fixture
def path(tmp_path):
    specimens.holding(with_formula("~ depth")).save(tmp_path / "fit.jaxhmm")
    return tmp_path / "fit.jaxhmm"


def edit(path, old, new, count=-1):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in members["jaxhmm.json"]
    members["jaxhmm.json"] = members["jaxhmm.json"].replace(old.encode(), new.encode(), count)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_file_that_is_cut_short_is_named(path):
    whole = path.read_bytes()
    for size in np.linspace(4, len(whole) - 1, 20).astype(int):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"fit\.jaxhmm is cut short or damaged"):
            jh.load(path)


def test_a_changed_byte_is_refused_or_changes_nothing(path, rng):
    whole, messages = path.read_bytes(), []
    for place in rng.choice(len(whole), 300, replace=False):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x21]) + whole[place + 1 :])
        try:
            jh.load(path).save(path)
            assert path.read_bytes() == whole
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 200
    assert all(path.name in message for message in messages)


def test_foreign_files_are_named(path):
    for content in (b"", b"x,y\n1,2\n", pickle.dumps({"a": 1})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"no file that fit\.save wrote"):
            jh.load(path)
    with path.open("wb") as file:
        np.savez(file, x=np.zeros(3))
    with pytest.raises(ValueError, match=r"a ZIP file, but none that fit\.save wrote"):
        jh.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*up to version 1: upgrade"),
        ("models.HMM", "models.Future", "the class 'models.Future', which this jaxhmm lacks"),
        ("models.HMM", "pathlib.Path", "the class 'pathlib.Path', which this jaxhmm lacks"),
        ('"n_states"', '"__class__"', "HMM with the field '__class__', which this jaxhmm lacks"),
        ('"n_states": 1,', "", "damaged: its HMM lacks n_states"),
        ('"float64"', '"object"', "damaged: an array has the type object"),
        ('"shape": [1]', '"shape": [1000000000000]', "damaged: cannot reshape"),
        ('"_penalty": null', '"_penalty": {"call": "print"}', "damaged: .* means nothing"),
        ('"_penalty": null', '"_penalty": ' + "[" * 10**5 + "]" * 10**5, "damaged"),
    ],
    ids=range(9),
)
def test_what_a_file_may_not_say(path, old, new, message):
    edit(path, old, new)
    with pytest.raises(ValueError, match=message):
        jh.load(path)


def test_sizes_are_refused_with_their_limits(path):
    with pytest.raises(ValueError, match=f"has {path.stat().st_size:,} bytes, and the limit is 99"):
        jh.load(path, max_bytes=99)
    with pytest.raises(ValueError, match=r"The description in .* the limit is 1,000"):
        jh.load(path, max_bytes=32_000)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("buffers/999", bytes(10**7))
    with pytest.raises(ValueError, match=r"would unpack to 10,0\d\d,\d+ bytes.*limit"):
        jh.load(path)


@pytest.mark.parametrize(
    "formula",
    [
        "~ bs(depth, df=4) * C(soil, Treatment('sand')) + cr(depth, knots=[-1, 0.5])",
        "~ I(depth ** 2) + {depth > 0} + np.log1p(abs(`water depth`)) + Q('water depth')",
        "~ 0 + C(soil, contr.sum) + cosinor(hour, 24) + sin(2 * pi * hour) + log(lag(x, 1))",
    ],
)
def test_ordinary_formulas_are_allowed(formula):
    assert unsafe_part(formula) is None


@pytest.mark.parametrize(
    ("formula", "part"),
    [
        ("~ np.load('weights.npy')", "np.load"),
        ("~ I(depth.values)", "depth.values"),
        ("~ s(depth.values)", "depth.values"),
        ("~ I(depth[0])", "depth[0]"),
        ("~ I([x for x in depth])", "[x for x in depth]"),
        ("~ I((lambda: depth)())", "lambda: depth"),
        ("~ I(f'{depth}')", "f'{depth}'"),
        ("~ C(soil, print)", "print"),
        ("~ center(depth, _state=1)", "_state=1"),
        ("""~ Q('a " b')""", """'a " b'"""),
    ],
)
def test_all_else_in_a_formula_is_found(formula, part):
    assert unsafe_part(formula) == part


@pytest.mark.parametrize("before", ['"formula": ', "[[], "])
def test_a_formula_in_a_file_never_runs(path, tmp_path, before):
    mark = tmp_path / "mark.npy"
    formula = f"depth + np.save('{mark.as_posix()}', 1)"
    edit(path, f'{before}"~ depth"', before + json.dumps(formula))
    with pytest.raises(ValueError, match=r"np\.save is neither a column nor an allowed transform"):
        jh.load(path, like=with_formula("~ depth"))
    assert not mark.exists()


@pytest.mark.parametrize("name", specimens.MODELS)
def test_every_field_that_holds_a_formula_is_checked(name, monkeypatch):
    """A file can leave out a formula's tilde, so only its field can give it away."""

    def record(text, is_in_formulas):
        assert is_in_formulas or not text.startswith("~")

    monkeypatch.setattr(encoding, "may_be_formula", record)
    encoding.Encoder().encode(specimens.MODELS[name](), encoding.Place())


def test_the_callers_own_formula_is_trusted(path):
    formula = "~ np.cbrt(depth)"
    with pytest.warns(UserWarning, match=r"will need this model as like=.*np\.cbrt"):
        specimens.holding(with_formula(formula)).save(path)
    with pytest.raises(ValueError, match="If you trust this one"):
        jh.load(path)
    assert jh.load(path, like=with_formula(formula)).model.inputs == ["depth"]
