"""Collects the wheels that a project needs on another machine.

`pip download` cannot resolve them: it evaluates environment markers for this machine, and downloads the
packages that the target already has.
"""

import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import Path as ZipPath

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from micl.data.formats.text import read_text
from micl.errors import InputError

SOURCE_ONLY_PACKAGES = {"antlr4-python3-runtime", "selectivesearch"}
"""Pure Python packages without a wheel on PyPI. A wheel that is built here runs on any target."""
MANYLINUX_TAG = re.compile(r"manylinux_2_(\d+)_(\w+)")
LEGACY_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
"""By glibc minor version (PEP 600)."""


@dataclass(frozen=True)
class Target:
    python_version: str
    platform: str
    installed_versions: Mapping[str, str]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"3\.\d+", self.python_version):
            raise InputError(f"--python-version {self.python_version} must have the form 3.12.")
        if not MANYLINUX_TAG.fullmatch(self.platform):
            raise InputError(
                f"--platform {self.platform} must have the form manylinux_2_28_x86_64, where 2.28 is the "
                "target's `ldd --version` and x86_64 is its `uname -m`."
            )

    @property
    def machine(self) -> str:
        return MANYLINUX_TAG.fullmatch(self.platform)[2]

    def format_pip_flags(self) -> list[str]:
        """Lists the tags of every older glibc too, because pip matches a PEP 600 tag exactly."""
        minor_versions = range(int(MANYLINUX_TAG.fullmatch(self.platform)[1]), 4, -1)
        tags = [tag for minor in minor_versions for tag in (f"manylinux_2_{minor}", LEGACY_TAGS.get(minor))]
        platform_flags = [f"--platform={tag}_{self.machine}" for tag in tags if tag]
        return ["--only-binary=:all:", f"--python-version={self.python_version}", *platform_flags]

    def needs_requirement(self, requirement: Requirement, extras: set[str]) -> bool:
        """Evaluates the marker of `requirement`, for a dependent package that is installed with `extras`."""
        environment = {
            "python_version": self.python_version,
            "python_full_version": f"{self.python_version}.0",
            "platform_machine": self.machine,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "os_name": "posix",
        }
        marker = requirement.marker
        return not marker or any(marker.evaluate(environment | {"extra": extra}) for extra in {"", *extras})


def read_installed_versions(path: Path) -> dict[str, str]:
    """Parses the output of `pip freeze`. A line without a version, such as `name @ URL`, is ignored."""
    pins = re.findall(r"^([\w.-]+)==(\d[\w.+!]*)\s*$", read_text(path), re.MULTILINE)
    if not pins:
        raise InputError(f"--installed {path} has no name==version line. Use `pip list --format=freeze`.")
    return {canonicalize_name(name): version for name, version in pins}


def collect_wheels(project: Path, extras: Sequence[str], target: Target, directory: Path) -> None:
    """Writes to `directory` the wheel of `project`, and those of the dependencies that `target` lacks."""
    directory.mkdir(parents=True)
    wheel = fetch_wheel(["wheel", "--wheel-dir"], [str(project)], directory)
    project_metadata = read_metadata(wheel).metadata
    if target.python_version not in SpecifierSet(python_range := project_metadata["Requires-Python"] or ""):
        raise InputError(f"--python-version {target.python_version} does not satisfy {python_range}.")
    if unknown_extras := set(extras) - set(project_metadata.get_all("Provides-Extra", [])):
        raise InputError(f"--extra {min(unknown_extras)} is not an extra of {project_metadata['Name']}.")
    wheels = {canonicalize_name(project_metadata["Name"]): wheel}
    queue = deque([Requirement(f"{project_metadata['Name']}[{','.join(extras)}]")])
    specifiers: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    visited = set()
    while queue:
        requirement = queue.popleft()
        name = canonicalize_name(requirement.name)
        specifiers[name] &= requirement.specifier
        if name in wheels and not satisfies(read_metadata(wheels[name]).version, specifiers[name]):
            wheels.pop(name).unlink()
        if name not in wheels:
            # The target's list does not say whether the dependencies of an extra are installed.
            if satisfies(target.installed_versions.get(name), specifiers[name]) and not requirement.extras:
                continue
            wheels[name] = download_wheel(name, specifiers[name], target, directory)
        if (key := (wheels[name], frozenset(requirement.extras))) not in visited:
            visited.add(key)
            dependencies = map(Requirement, read_metadata(wheels[name]).requires or [])
            queue.extend(item for item in dependencies if target.needs_requirement(item, requirement.extras))


def satisfies(version: str | None, specifier: SpecifierSet) -> bool:
    return version is not None and specifier.contains(version, prereleases=True)


def read_metadata(wheel: Path) -> metadata.Distribution:
    entries = ZipPath(wheel).iterdir()
    return metadata.PathDistribution(next(entry for entry in entries if entry.name.endswith(".dist-info")))


def download_wheel(name: str, specifier: SpecifierSet, target: Target, directory: Path) -> Path:
    """Prefers the version that is installed here, because those versions are known to work together."""
    local_versions = [Version(package.version).public for package in metadata.distributions(name=name)]
    candidates = [f"{name}=={version}" for version in local_versions[:1] if satisfies(version, specifier)]
    is_source_only = name in SOURCE_ONLY_PACKAGES
    command = (
        ["wheel", "--wheel-dir"] if is_source_only else ["download", *target.format_pip_flags(), "--dest"]
    )
    return fetch_wheel(command, [*candidates, f"{name}{specifier}"], directory)


def fetch_wheel(command: list[str], candidates: list[str], directory: Path) -> Path:
    """Runs the pip `command`, which ends with its output flag, on each candidate until one succeeds."""
    with TemporaryDirectory(dir=directory) as output_directory:
        for candidate in candidates:
            arguments = [sys.executable, "-m", "pip", *command, output_directory, "--no-deps", candidate]
            if (result := subprocess.run(arguments, capture_output=True, text=True)).returncode == 0:
                (wheel,) = Path(output_directory).iterdir()
                print(f"Adding {wheel.name}", flush=True)
                return wheel.rename(directory / wheel.name)
    raise InputError(
        f"pip has no wheel of {candidate}. Check the network, --python-version and --platform.\n"
        f"{result.stderr.strip()}"
    )
