"""Which changes to a schema are breaks, in what a program sends and in what it reads."""

import pytest

from tests.compatibility.compare_schemas import Inputs, Outputs

TEXT, WHOLE, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
KEEPS_UNKNOWN = {"x-kubernetes-preserve-unknown-fields": True}


def record(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def with_rule(rule, **fields):
    return record(**fields) | {"x-kubernetes-validations": [{"rule": rule, "message": "no"}]}


def breaks(direction, old, new):
    return direction(old, new).breaks("x", old, new)


@pytest.mark.parametrize(
    ("wide", "narrow", "finding"),
    [
        (NUMBER, WHOLE, "x: no longer takes number"),
        ({}, TEXT, "x: no longer takes anything"),
        ({"anyOf": [TEXT, NULL]}, TEXT, "x: no longer takes null"),
        ({"type": ["string", "null"]}, TEXT, "x: no longer takes null"),
        (TEXT | {"nullable": True}, TEXT, "x: no longer takes null"),
        (TEXT, {"enum": ["a"]}, "x: now takes only ['a']"),
        ({"enum": ["a", "b"]}, {"const": "a"}, "x: no longer takes 'b'"),
        (TEXT, TEXT | {"pattern": "^a"}, "x: pattern is now ^a"),
        (TEXT, TEXT | {"maxLength": 5}, "x: maxLength is now 5"),
        (WHOLE | {"minimum": 0}, WHOLE | {"minimum": 1}, "x: minimum is now 1"),
        ({"type": "array", "items": NUMBER}, {"type": "array", "items": WHOLE}, "x[]: no longer takes number"),
        ({"type": "object"}, {"type": "object", "additionalProperties": TEXT}, "x.*: no longer takes anything"),
        (record(a=TEXT, b=TEXT), record(a=TEXT), "x.b: removed"),
        (record(a=TEXT | {"default": "a"}), record("a", a=TEXT), "x.a: is now required"),
        (record(), record() | {"additionalProperties": False}, "x: no longer takes unknown fields"),
        (record() | KEEPS_UNKNOWN, record(), "x: no longer takes unknown fields"),
        (record(a=TEXT), with_rule("!has(self.a) || self.a != ''", a=TEXT), "x: a new or changed rule: no"),
        (with_rule("has(self.a) || has(self.b)"), with_rule("has(self.a)"), "x: a new or changed rule: no"),
    ],
)
def test_an_input_may_widen_and_may_not_narrow(wide, narrow, finding):
    assert breaks(Inputs, wide, narrow) == [finding]
    assert breaks(Inputs, narrow, wide) == []


@pytest.mark.parametrize(
    ("narrow", "wide", "finding"),
    [
        (WHOLE, NUMBER, "x: may now be number"),
        (TEXT, {"anyOf": [TEXT, NULL]}, "x: may now be null"),
        (TEXT | {"format": "date-time"}, TEXT, "x: is no longer a date-time"),
        (record(a=TEXT, b=TEXT), record(a=TEXT), "x.b: removed"),
        (record("a", a=TEXT), record(a=TEXT), "x.a: may now be missing"),
    ],
)
def test_an_output_may_promise_more_and_may_not_promise_less(narrow, wide, finding):
    assert breaks(Outputs, narrow, wide) == [finding]
    assert breaks(Outputs, wide, narrow) == []


@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        ("!has(self.b) || has(self.a)", True),
        ("has(self.b) == has(oldSelf.b) && (!has(self.b) || self.b == oldSelf.b)", True),
        ("has(self.a) == has(oldSelf.a) && (!has(self.a) || self.a == oldSelf.a)", False),
        ("has(self.b)", False),
    ],
)
def test_a_new_rule_passes_if_only_a_new_field_sets_it_off(rule, passes):
    expected = [] if passes else ["x: a new or changed rule: no"]
    assert breaks(Inputs, record(a=TEXT), with_rule(rule, a=TEXT, b=TEXT)) == expected


def test_a_model_that_holds_itself_is_reported_by_its_name():
    def tree(leaf):
        return {"$ref": "#/$defs/Tree", "$defs": {"Tree": record(leaf=leaf, child={"$ref": "#/$defs/Tree"})}}

    assert breaks(Inputs, tree(TEXT), tree(WHOLE)) == ["Tree.leaf: no longer takes string"]
