"""Write api.md from the docstrings of `longaxis.__all__`: python docs/generate_api.py"""

import inspect
import re
import textwrap
from annotationlib import Format
from pathlib import Path

import longaxis

PAGE = Path(__file__).with_name("api.md")
HEADER = "# API reference\n\nGenerated from the docstrings by `python docs/generate_api.py`."
LIST_SECTIONS = {"Parameters", "Other Parameters", "Attributes", "Returns", "Yields", "Raises"}
LIST_SECTIONS |= {"Warns", "See Also"}


def get_own_docstring(value):
    """Return the docstring. Unlike `inspect.getdoc`, do not look in base classes."""
    if inspect.isclass(value):
        return inspect.cleandoc(vars(value).get("__doc__") or "")
    owner = value if isinstance(value, property) else unwrap_descriptor(value)
    return inspect.cleandoc(owner.__doc__ or "")


def get_members(value):
    """Return by name the public functions of a module, or methods and properties of a class.

    Members that a class inherits from another library are omitted.
    """
    if inspect.ismodule(value):
        functions = inspect.getmembers(value, inspect.isfunction)
        return {
            name: function
            for name, function in functions
            if name[0] != "_" and function.__module__ == value.__name__
        }
    members = {}
    for name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
        function = unwrap_descriptor(member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("longaxis")
        if is_ours and not name.startswith("_"):
            members[name] = member
    return members


def unwrap_descriptor(member):
    """Return the function behind a property, cached property, class method or decorator."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return inspect.unwrap(getattr(function, "__func__", function))


def collect_entries():
    """Return every public object and member by its name below `longaxis`."""
    entries = {}
    for name in longaxis.__all__:
        entries[name] = value = getattr(longaxis, name)
        entries |= {f"{name}.{key}": member for key, member in get_members(value).items()}
    return entries


def format_signature(name, value):
    """Return the call with its defaults, or "" for what users do not call."""
    if inspect.isclass(value):
        is_called = "Parameters\n---" in get_own_docstring(value)
    else:
        is_called = callable(value)
    if not is_called:
        return ""
    signature = inspect.signature(unwrap_descriptor(value), annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    # The address in a default such as a sentinel object changes with every run.
    call = name + re.sub(r"<[^<>]* at 0x\w+>", "...", str(inspect.Signature(parameters)))
    lines = textwrap.fill(call, 96, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"


def format_entries(body):
    """Convert "name : type" lines with indented descriptions to a Markdown list."""
    items = []
    for heading, description in re.findall(r"^(\S.*)\n?((?:(?: .*)?\n)*)", body + "\n", re.M):
        name, _, kind = " ".join(heading.split()).partition(" : ")
        item = f"- `{name}`" + (f" ({kind})" if kind else "")
        text = textwrap.indent(textwrap.dedent(description).strip(), "  ").lstrip()
        items.append(f"{item}: {text}" if text else item)
    return "\n".join(items)


def format_docstring(docstring):
    """Convert a numpydoc docstring to Markdown paragraphs."""
    docstring = re.sub(r":\w+:`~?|``", "`", docstring)
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.M)
    paragraphs = [summary]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        paragraphs += [f"**{title}**", format_entries(body) if title in LIST_SECTIONS else body]
    text = "\n\n".join(paragraph.strip() for paragraph in paragraphs)
    return re.sub(r"^>>> .*(?:\n.+)*", lambda match: f"```pycon\n{match[0]}\n```", text, flags=re.M)


def render_page():
    """Return the Markdown of the whole reference."""
    index, sections = ["| Name | Purpose |", "|---|---|"], []
    for name, value in collect_entries().items():
        docstring = get_own_docstring(value)
        if "." not in name:
            summary = " ".join(format_docstring(docstring).partition("\n\n")[0].split())
            index.append(f"| [`{name}`](#{name.lower()}) | {summary.replace('|', r'\|')} |")
        heading = f"{'###' if '.' in name else '##'} {name}"
        sections += [heading, format_signature(name, value), format_docstring(docstring)]
    return "\n\n".join(filter(None, [HEADER, "\n".join(index), *sections])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
