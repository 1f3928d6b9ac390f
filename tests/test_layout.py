"""The arrangement of the tests themselves."""

import re

from tests.support.paths import ROOT

IMPORT_OF_TESTS = re.compile(r"^\s*(from|import) (tests)?[\w.]*(\.| import )test_\w+", re.MULTILINE)


def test_no_test_file_imports_another():
    files = (ROOT / "tests").rglob("*.py")
    assert [path.name for path in files if IMPORT_OF_TESTS.search(path.read_text())] == []
