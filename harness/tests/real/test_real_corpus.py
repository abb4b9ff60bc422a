"""Each bug of the regression corpus is caught. Each test installs the bug's releases, and removes them."""

import pytest

from kvconform.gating.corpus import load_corpus


@pytest.mark.parametrize("name", [regression.name for regression in load_corpus()])
def test_a_reported_bug_is_caught(cli, tmp_path, name):
    result = cli("regressions", name, "--out", tmp_path)
    assert (result.status, result.out.startswith("Caught 1 of 1")) == (0, True), result.out + result.err
