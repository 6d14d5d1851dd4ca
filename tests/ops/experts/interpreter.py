"""Runs Triton kernels on the CPU."""

import dataclasses
import os
import sys
from typing import Any


def start_interpreter() -> None:
    """Holds for the rest of the process: Triton chooses between compiling and interpreting as it is imported."""
    assert "triton" not in sys.modules, "Triton is already imported"
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        # Triton 3.6 gets a loop's bound by calling int() on an array of one element, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index
    # It would spend a third of its time on overflow checks, whose results it reads only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
