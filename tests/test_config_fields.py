"""The config classes are the reference for recipes, so each field must say what it is."""

import ast
import re

from miralib.files import PACKAGE


def undocumented(source):
    """Fields with no comment after or just above them, and no mention in the class's docstring."""
    lines = source.splitlines()
    for cls in ast.walk(ast.parse(source)):
        if isinstance(cls, ast.ClassDef) and "config" in map(ast.unparse, cls.decorator_list):
            named = re.findall(r"`(\w+)`", ast.get_docstring(cls) or "")
            for field in (node for node in cls.body if isinstance(node, ast.AnnAssign)):
                if "ClassVar" in ast.unparse(field.annotation):
                    continue
                above = lines[field.lineno - 2].lstrip().startswith("#")
                after = "#" in lines[field.end_lineno - 1].encode()[field.end_col_offset :].decode()
                if not (above or after or field.target.id in named):
                    yield f"{cls.name}.{field.target.id}"


def test_a_field_that_says_nothing_is_found():
    source = '@config\nclass A:\n    "On `a`."\n    a: int\n    b: int  # x\n    c: str = "#"'
    assert list(undocumented(source)) == ["A.c"]


def test_every_field_of_every_config_is_documented():
    missing = {
        path.relative_to(PACKAGE).as_posix(): fields
        for path in PACKAGE.rglob("*.py")
        if (fields := list(undocumented(path.read_text(encoding="utf-8"))))
    }
    assert not missing
