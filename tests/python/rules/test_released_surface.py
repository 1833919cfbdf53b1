"""Programs written against a release keep working. tests/cpp/released has the C++ side."""

import json
from pathlib import Path

import pytest
import surface

from skiptile import cli

RECORDS = sorted(Path(__file__).parents[1].glob("data/surface-*.json"))
each_release = pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)


def serves(now, released):
    """Whether every call that fitted the released parameters means the same now."""
    if released is None or now is None:
        return released is None
    (positional, keywords), (old_positional, old_keywords) = (
        [[each for each in part.split(", ") if each] for part in text.partition("*, ")[::2]]
        for text in (now, released)
    )
    added = positional[len(old_positional) :] + list(set(keywords) - set(old_keywords))
    return (
        positional[: len(old_positional)] == old_positional
        and set(old_keywords) <= set(positional + keywords)
        and all("=" in each for each in added)
    )


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("a, b=1, *, c=2", True),
        ("a, b=1, d=0, *, e=0, c=2", True),
        ("b=1, a, *, c=2", False),
        ("a, b=3, *, c=2", False),
        ("a, b=1", False),
        ("a, b=1, *, c=2, d", False),
        (None, False),
    ],
)
def test_the_comparison_sees_each_kind_of_break(now, expected):
    assert serves(now, "a, b=1, *, c=2") == expected


def test_the_first_release_is_on_record():
    assert "surface-421133d" in [path.stem for path in RECORDS]


@each_release
def test_names_and_signatures(record):
    now, released = surface.names(), json.loads(record.read_text())["names"]
    assert not released.keys() - now.keys()
    assert not {name: now[name] for name, old in released.items() if not serves(now[name], old)}


@each_release
def test_flags(record):
    now, released = surface.flags(), json.loads(record.read_text())["flags"]
    assert {flag: now.get(flag, "gone") for flag in released} == released


@pytest.mark.parametrize(
    "line",
    [
        "demo --device cpu",
        "bench --device cuda",
        *(f"prune in out --method {method}" for method in ("magnitude", "wanda", "none")),
        "prune in out --window 512",
    ],
)
def test_the_values_of_flags(line):
    *_, flag, value = words = line.split()
    assert str(getattr(cli._parser().parse_args(words), flag.removeprefix("--"))) == value


def test_abbreviated_flags():
    options = cli._parser().parse_args(["prune", "in", "out", "--e", "text", "--s", "a", "b"])
    assert (options.eval, options.skip) == (Path("text"), ["a", "b"])
