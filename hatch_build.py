"""Adds the libraries for embeddings to the dependencies, wherever they have wheels.

onnxruntime has no source release, so asking for it anywhere else would fail the whole install. Without these libraries
the guard only counts repeats.
"""

import sys
from collections.abc import Collection
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags


def _macos_from(release: int) -> str:
    """Also true on Linux. Older installers fail on comparing `platform_release` where that is no version number."""
    return " and ".join(f"'Darwin Kernel Version {old + 9}.' not in platform_version" for old in range(10, release))


_CPU = "(platform_machine == 'x86_64' or platform_machine == 'aarch64' or platform_machine == 'arm64')"
_ONNX = (
    f"{_CPU} and ((python_version < '3.13' and {_macos_from(11)})"
    f" or (python_version == '3.13' and {_macos_from(13)})"
    f" or (python_version == '3.14' and {_macos_from(14)}"
    " and (sys_platform != 'darwin' or platform_machine == 'arm64')))"
)
_MACOS_BEFORE_14 = " or ".join(f"'Darwin Kernel Version {darwin}.' in platform_version" for darwin in (20, 21, 22))

# The lowest versions are the last with wheels for macOS 11.
EMBEDDER = [
    f"huggingface-hub>=2.9; {_ONNX}",
    f"numpy>=2.4; {_ONNX}",
    f"onnxruntime>=1.19.2; {_ONNX}",
    f"tokenizers>=0.23,<1; {_ONNX}",  # transformers, which the sentence-transformers extra brings, allows no later one
]
FAISS = [
    f"faiss-cpu>=1.13; {_CPU} and python_version < '3.16' and {_macos_from(14)}",
    # Without the upper bound, installers would try to compile 1.12 there.
    f"faiss-cpu>=1.10,<1.11; python_version < '3.14' and ({_MACOS_BEFORE_14})",
]


def embedding_libraries(system: str, tags: Collection[str]) -> list[str]:
    """No marker tells of the C library, so for that this goes by the system on which the package is built."""
    if system == "darwin" or any(tag.startswith("manylinux_2_28_") for tag in tags):
        return [*EMBEDDER, *FAISS]
    return FAISS if any(tag.startswith("musllinux_1_2_") for tag in tags) else []


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = [
            *self.config["dependencies"],
            *embedding_libraries(sys.platform, [*platform_tags()]),
        ]
