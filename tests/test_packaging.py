"""Which systems get the libraries for embeddings. The expected values are those of the published wheels."""

import pytest
from packaging.requirements import Requirement

from hatch_build import embedding_libraries

BOTH, FAISS, NEITHER = {"onnxruntime", "faiss-cpu"}, {"faiss-cpu"}, set()


def installed(system, tags, **environment):
    required = map(Requirement, embedding_libraries(system, tags))
    names = [each.name for each in required if each.marker.evaluate({"sys_platform": system, **environment})]
    assert len(names) == len(set(names))
    return BOTH.intersection(names)


@pytest.mark.parametrize(
    ("tag", "machine", "python", "expected"),
    [
        ("manylinux_2_28", "x86_64", "3.11", BOTH),
        ("manylinux_2_28", "aarch64", "3.14", BOTH),
        ("manylinux_2_28", "x86_64", "3.15", FAISS),
        ("manylinux_2_28", "riscv64", "3.12", NEITHER),
        ("manylinux_2_26", "x86_64", "3.12", NEITHER),
        ("musllinux_1_2", "x86_64", "3.12", FAISS),
    ],
)
def test_on_linux(tag, machine, python, expected):
    environment = {"platform_machine": machine, "python_version": python, "platform_version": "#1 SMP"}
    assert installed("linux", [f"{tag}_{machine}"], **environment) == expected


@pytest.mark.parametrize(
    ("darwin", "machine", "python", "expected"),
    [
        (24, "arm64", "3.14", BOTH),
        (24, "arm64", "3.15", FAISS),
        (24, "x86_64", "3.13", BOTH),
        (24, "x86_64", "3.14", FAISS),
        (22, "arm64", "3.13", BOTH),
        (22, "arm64", "3.14", NEITHER),
        (21, "x86_64", "3.12", BOTH),
        (21, "arm64", "3.13", FAISS),
    ],
)
def test_on_macos(darwin, machine, python, expected):
    version = f"Darwin Kernel Version {darwin}.6.0: Mon Jul 29 21:14:30 PDT 2024"
    assert (
        installed("darwin", [], platform_machine=machine, python_version=python, platform_version=version) == expected
    )
