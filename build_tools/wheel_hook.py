"""Hatch's build hook: compiles every target's kernels, and puts them and their sources in the wheel."""

import platform
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return  # A checkout builds each module when it is first used, and again when its sources change.
        sys.path.insert(0, self.root)
        from ktiree.compiler.operators import build_all
        from ktiree.tables.targets import TARGETS, host_targets
        from ktiree.utils.files import KERNEL_SOURCES, MODEL_FAMILIES

        # With the microkernels of other architectures, an installed wheel can compile for those too.
        for path in [KERNEL_SOURCES, MODEL_FAMILIES, *build_all(host_targets(), TARGETS)]:
            build_data["force_include"][str(path)] = f"ktiree/data/{path.relative_to(Path(self.root).resolve())}"
        # Modules are machine code, but link against nothing: neither Python nor libc.
        build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")
