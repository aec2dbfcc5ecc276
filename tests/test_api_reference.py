"""docs/api.md has every public name, argument and field."""

import inspect
import re

from support import api_reference

import lfads_suite as ls


def test_the_page_is_current():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.format_page(), "Run: python tests/support/api_reference.py"
    assert all(f"### `ls.{name}`" in page or f"### `ls.{name}." in page for name in dir(ls))


def test_every_method_that_the_manual_calls_on_a_model_is_listed():
    text = " ".join(page.read_text(encoding="utf-8") for page in api_reference.PAGE.parent.glob("*.md"))
    called = {
        name for name in re.findall(r"\bmodel\.(\w+)\(", text) if name in vars(api_reference.LatentModel)
    }
    assert "infer" in called and called <= set(api_reference.MODEL_METHODS)


def test_every_argument_and_field_is_described():
    items = {
        name: item for section in api_reference.list_sections().values() for name, item in section.items()
    }
    missing = []
    for name, cls in [(name, item) for name, item in items.items() if inspect.isclass(item)]:
        missing += [
            f"{name}.{field}" for field, text in api_reference.describe_fields(cls).items() if not text
        ]
        items |= {f"{name}.{key}": member for key, member in api_reference.list_members(cls).items()}
    for name, item in items.items():
        arguments = inspect.signature(item).parameters.keys() - {"self"} if inspect.isroutine(item) else ()
        missing += [name] * (not item.__doc__)
        missing += [
            f"{name}({key})" for key in arguments if not re.search(rf"\b{key}[:`]", item.__doc__ or "")
        ]
    assert not missing
