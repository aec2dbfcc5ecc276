"""Writes docs/api.md from the signatures and docstrings of the public names: python tests/support/api_reference.py"""

import ast
import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from pathlib import Path

import lfads_suite as ls
from lfads_suite.encoding.comparison import Encoding
from lfads_suite.evaluation.evaluator import Evaluation
from lfads_suite.inference.results import Inference
from lfads_suite.inference.stream import Stream
from lfads_suite.models.base import LatentModel
from lfads_suite.models.decoding.base import BehaviorFilter

PAGE = Path(__file__).parents[2] / "docs/api.md"
INTRODUCTION = """# Python reference

This page lists every public function, class and method, with its arguments and results. It assumes
`import lfads_suite as ls`. The [glossary](glossary.md) defines the terms, and [Extending](extending.md) describes the
methods that a new model supplies. A bad argument raises `ls.UserError`, whose message names the cause.

The page is generated from the docstrings by `python tests/support/api_reference.py`,
and a test checks that it is current.
"""
# The other methods of these classes are for the package and for subclasses.
MODEL_METHODS = [
    "infer",
    "stream",
    "to_onnx",
    "refit_decoder",
    "calibrate_uncertainty",
    "save_checkpoint",
    "load_from_checkpoint",
]
MODEL_METHODS += ["select_session", "make_initial_state", "step"]
METHODS = {LatentModel: MODEL_METHODS, Inference: ["to_xarray", "to_pynapple"]}


def list_exports(module, prefix):
    return {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}


def list_sections():
    """Return the public objects by section and by the name that a user writes."""
    exports = list_exports(ls, "ls")
    return {
        "Functions": {name: item for name, item in exports.items() if not inspect.isclass(item)},
        "Data and errors": {name: item for name, item in exports.items() if inspect.isclass(item)},
        "Trained models": {f"model.{name}": getattr(LatentModel, name) for name in MODEL_METHODS}
        | {"model.calibrate": BehaviorFilter.calibrate},
        "Results": {cls.__name__: cls for cls in (Inference, Stream, Evaluation, Encoding)},
        "Figures": list_exports(ls.figures, "ls.figures"),
        "Analyses": list_exports(ls.analysis, "ls.analysis"),
    }


def list_members(cls):
    """Return the public methods and properties of `cls` by name."""
    members = {name: item for name, item in vars(cls).items() if not name.startswith("_")}
    return {
        name: members[name]
        for name in METHODS.get(cls, members)
        if inspect.isfunction(members[name]) or isinstance(members[name], property)
    }


def parse_docstring(item):
    """Return the text of a docstring, and its sections such as "Args" by heading."""
    text, *rest = re.split(
        r"^(Args|Attributes|Returns|Raises):\n", inspect.cleandoc(item.__doc__ or ""), flags=re.M
    )
    return text.strip(), {
        key: textwrap.dedent(body).strip() for key, body in zip(rest[::2], rest[1::2], strict=True)
    }


def parse_entries(section):
    entries = (entry.partition(": ") for entry in re.split(r"\n(?=\S)", section) if entry)
    return {name: " ".join(text.split()) for name, _, text in entries}


def describe_fields(cls):
    """Return each field's entry under "Attributes", or else its comment."""
    comments = dict(re.findall(r"^    (\w+): .*?  # (?!type:)(.*)", inspect.getsource(cls), re.M))
    entries = comments | parse_entries(parse_docstring(cls)[1].get("Attributes", ""))
    return (
        {field.name: entries.get(field.name, "") for field in fields(cls)} if is_dataclass(cls) else entries
    )


def format_signature(name, function):
    """Return the call with its defaults and its result type, as the source spells them."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.args.args = [
        argument for argument in definition.args.args if argument.arg not in ("self", "cls")
    ]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    call = f"{name}({ast.unparse(definition.args)}) -> {ast.unparse(definition.returns).strip(chr(39))}"
    return textwrap.fill(call, 110, subsequent_indent="    ", break_on_hyphens=False)


def format_table(heading, entries):
    rows = (f"| `{name}` | {text.replace('|', r'\|')} |" for name, text in entries.items())
    return ["\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])] if entries else []


def format_entry(name, item, level):
    """Return the paragraphs on a function, a property or a class."""
    text, sections = parse_docstring(item)
    parts = [f"{'#' * level} `{name}`"]
    if inspect.isroutine(item):
        parts.append(f"```text\n{format_signature(name, item)}\n```")
    parts += [text, *format_table("Argument", parse_entries(sections.get("Args", "")))]
    parts += [f"**{key}:** {sections[key]}" for key in ("Returns", "Raises") if key in sections]
    if inspect.isclass(item):
        parts += format_table("Field", describe_fields(item))
        for member_name, member in list_members(item).items():
            parts += format_entry(f"{item.__name__}.{member_name}", member, level + 1)
    return parts


def format_page():
    parts = [INTRODUCTION.strip()]
    sections = list_sections()
    for heading, items in sections.items():
        links = (f"[`{name}`](#{re.sub(r'\W', '', name).lower()})" for name in items)
        parts.append(f"**{heading}:** {', '.join(links)}")
    for heading, items in sections.items():
        parts += [
            f"## {heading}",
            *(part for name, item in items.items() for part in format_entry(name, item, 3)),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(format_page(), encoding="utf-8")
