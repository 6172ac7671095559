"""A small instruction set that every machine has: questions about the standard library, answered by its docstrings."""

import importlib
import inspect

_MODULES = """argparse ast base64 bisect calendar cmath codecs collections configparser contextlib copy csv dataclasses
    datetime decimal difflib enum filecmp fnmatch fractions functools gettext glob heapq html inspect io ipaddress
    itertools json keyword logging math mimetypes operator pathlib pprint queue random re secrets shlex shutil
    statistics string struct tempfile textwrap threading time timeit tokenize traceback unicodedata uuid warnings
    weakref""".split()  # noqa: SIM905
_QUESTIONS = ("What does {} do in Python?", "Describe Python's {} in a sentence or two.", "What is {} for?")


def python_docstrings() -> list[dict[str, str]]:
    """Rows of `instruction` and `output`. An answer is the first paragraph of a docstring, and is used once."""
    rows: dict[str, str] = {}
    for module in map(importlib.import_module, _MODULES):
        for name, member in sorted(vars(module).items()):
            # By where it was defined, which leaves out what another package has put there.
            own = str(getattr(member, "__module__", "")).lstrip("_").partition(".")[0] == module.__name__
            if own and callable(member) and not name.startswith("_"):
                answer = " ".join(inspect.cleandoc(member.__doc__ or "").split("\n\n")[0].split())
                if 25 <= len(answer) <= 300 and answer.endswith(".") and "->" not in answer:
                    rows.setdefault(answer, _QUESTIONS[len(rows) % len(_QUESTIONS)].format(f"{module.__name__}.{name}"))
    return [{"instruction": question, "output": answer} for answer, question in rows.items()]
