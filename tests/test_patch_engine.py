import importlib
import itertools
import sys
import types

import pytest

from mindspeed_llm.import_hooks import around_import
from mindspeed_llm.patching import Patch, Patcher, PatchError, fingerprint

SOURCE = '''
def double(x):
    """Twice."""
    return 2 * x

class Shape:
    @staticmethod
    def area(width, height):
        return width * height

    @classmethod
    def label(cls):
        return cls.__name__
'''
NUMBERS = itertools.count()


@pytest.fixture
def package(tmp_path, monkeypatch):
    name = f"upstream{next(NUMBERS)}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("from .maths import double as twice\n")
    (tmp_path / name / "maths.py").write_text(SOURCE)
    (tmp_path / name / "late.py").write_text("from .maths import double\n")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def plus_one(original):
    return lambda *args: original(*args) + 1


def patch(package, path="double", signature="x", action="wrap", using=plus_one, name="mine"):
    target = f"{package}.maths:{path}"
    return Patch(name=name, target=target, action=action, using=using, signature=signature, why="", until="")


def test_aliases_follow_apply_and_undo_and_twice_is_once(package):
    top, patcher = importlib.import_module(package), Patcher(package)
    original = top.twice
    for _ in range(2):
        patcher.apply([patch(package), patch(package)])
    late = importlib.import_module(f"{package}.late")
    assert top.twice(5) == top.maths.double(5) == late.double(5) == 11
    patcher.undo()
    assert top.twice is top.maths.double is late.double is original
    assert not patcher.is_applied(patch(package))


def test_descriptors_are_kept(package):
    Patcher(package).apply(
        [
            patch(package, "Shape.area", "width, ..."),
            patch(package, "Shape.label", "cls", "replace", lambda cls: cls.__name__.lower()),
        ]
    )
    shape = sys.modules[f"{package}.maths"].Shape
    assert (shape().area(2, 3), shape.area(2, 3), shape.label()) == (7, 7, "shape")


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        ({"path": "dubble"}, "does not exist"),
        ({"path": "Shapes.area"}, "does not exist"),
        ({"path": "Shape.area", "signature": "width"}, r"takes \(width, height\)"),
        ({"path": "Shape.area", "signature": "height, ..."}, r"takes \(width, height\)"),
        ({"action": "replace"}, "would discard patch 'mine'"),
        ({"path": "Shape.label", "signature": "cls", "using": lambda original: 1 / 0}, "could not be applied"),
    ],
)
def test_one_bad_patch_is_named_and_nothing_is_applied(package, bad, says):
    top = importlib.import_module(package)
    with pytest.raises(PatchError, match=f"patch 'bad'.*{says}"):
        Patcher(package).apply([patch(package), patch(package, name="bad", **bad)])
    assert top.twice(5) == top.maths.double(5) == 10


def test_a_copy_outside_the_package_is_reported(package, monkeypatch):
    script = types.ModuleType("users_script")
    script.double = importlib.import_module(package).twice
    monkeypatch.setitem(sys.modules, "users_script", script)
    with pytest.warns(UserWarning, match=r"users_script\.double .* stays unpatched"):
        Patcher(package).apply([patch(package)])


def test_a_fingerprint_follows_the_code_and_not_its_layout(package, tmp_path):
    def fingerprints(source):
        (tmp_path / package / "maths.py").write_text(source)
        return [fingerprint(f"{package}.maths:{path}") for path in ("double", "Shape.area")]

    double, area = fingerprints(SOURCE)
    assert fingerprints(SOURCE.replace("Twice.", "Other words.").replace("2 * x", "(2*x)  # why")) == [double, area]
    changed_double, same_area = fingerprints(SOURCE.replace("2 * x", "0 * x"))
    assert (changed_double != double, same_area) == (True, area)


def test_hooks_run_around_the_first_import_or_at_once(package):
    events = []

    def note(event):
        return lambda: events.append((event, hasattr(sys.modules[f"{package}.late"], "double")))

    around_import(f"{package}.late", before=note("before"), after=note("after"))
    importlib.import_module(package)
    assert not events
    importlib.import_module(f"{package}.late")
    around_import(f"{package}.late", after=note("late"))
    assert events == [("before", False), ("after", True), ("late", True)]
