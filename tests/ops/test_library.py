"""The cache of built kernels, on a source of one line."""

import os
import tempfile

import pytest

from raymoe.ops import library
from raymoe.storage import node_scratch

NOTING = '#!/bin/sh\ncase "$*" in *" -o "*) echo >>"$0.builds";; esac\nexec cc "$@" $PROCESSOR\n'


@pytest.fixture
def start(compiler, tmp_path, monkeypatch):
    """Does what a new process does. Returns what the library answers, and how many builds there have been."""
    (tmp_path / "cc").write_text(NOTING)
    (tmp_path / "cc").chmod(0o755)
    (tmp_path / "answer.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER + __AVX__; }\n')
    (tmp_path / "answer.h").write_text("#define ANSWER 1\n")
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    build = library.build.__wrapped__
    return lambda flags=library.FLAGS: (build(flags).answer(), len((tmp_path / "cc.builds").read_text()))


def test_a_build_is_reused_until_the_source_the_flags_or_the_processor_change(start, tmp_path, monkeypatch):
    assert start() == start() == (2, 1)
    (tmp_path / "answer.h").write_text("#define ANSWER 2\n")
    assert start() == (3, 2)
    assert start(f"{library.FLAGS} -O1") == (3, 3)
    monkeypatch.setenv("PROCESSOR", "-mno-avx -D__AVX__=0")
    assert start() == start() == (2, 4)


@pytest.mark.parametrize("flaw", ["open to others", "another's"])
def test_no_code_is_loaded_from_a_folder_that_another_user_can_write(start, flaw, monkeypatch):
    assert start() == (2, 1)
    if flaw == "open to others":
        node_scratch().chmod(0o777)
    else:
        scratch, other = node_scratch(), os.getuid() + 1
        scratch.rename(scratch.with_name(f"raymoe-{other}"))
        monkeypatch.setattr(os, "getuid", lambda: other)
    assert start() == (2, 2)
