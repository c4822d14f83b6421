"""Verifies, unpacks and installs the bundle beside this file, then runs or resumes `micl train`.

    python run.py out=runs/a [OVERRIDE ...]

The overrides follow those stored in manifest.json. Only the standard library and pip are required.
"""

# An older Python must be able to parse this file, to report the version mismatch.
from __future__ import annotations

import argparse
import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

MANIFEST_FILE, WHEEL_DIRECTORY, HUB_DIRECTORY = "manifest.json", "wheels", "huggingface/hub"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        sys.exit(f"{path} is missing or damaged. Copy it again.")
    expected = f"Python {manifest['python_version']} on {manifest['machine']}"
    actual = f"Python {sys.version_info.major}.{sys.version_info.minor} on {platform.machine()}"
    if actual != expected:
        sys.exit(
            f"The bundle is for {expected}, and {sys.executable} is {actual}. "
            "Use another interpreter, or rebuild the bundle with --python-version and --platform."
        )
    return manifest


def verify_parts(hashes: dict[Path, str]) -> None:
    errors = [
        f"{path} is {'damaged' if path.is_file() else 'missing'}."
        for path, expected_hash in hashes.items()
        if not path.is_file() or hash_file(path) != expected_hash
    ]
    if errors:
        sys.exit("\n  ".join(["Copy these parts again:", *errors]))


def read_chunks(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(tarfile.RECORDSIZE), b"")


def unpack_parts(hashes: dict[Path, str], directory: Path) -> None:
    print(f"Verifying and unpacking {len(hashes)} parts.", flush=True)
    verify_parts(hashes)
    chunks = read_chunks(list(hashes))
    with tarfile.open(fileobj=SimpleNamespace(read=lambda _: next(chunks, b"")), mode="r|") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(directory)


def install_wheels(wheel_directory: Path, directory: Path) -> None:
    wheels = sorted(wheel_directory.glob("*.whl"))
    print(f"Installing {len(wheels)} wheels.", flush=True)
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--no-index", *wheels]
    # --target ignores installed packages, so a dry run checks that they satisfy the wheels' requirements.
    # pip permits a dry run in an externally managed environment only with --report.
    for flags in (
        ["--dry-run", "--report", os.devnull],
        ["--no-deps", "--no-compile", "--target", directory],
    ):
        if subprocess.run([*command, *flags]).returncode:
            sys.exit(
                f"pip cannot install the bundle for {sys.executable}. Activate the environment that "
                "--installed listed, or rebuild the bundle with this one's `pip list --format=freeze`."
            )


def create_once(directory: Path, populate: Callable[[Path], None]) -> None:
    """Unless `directory` exists, calls `populate` on a temporary directory, and renames that to it."""
    if not directory.exists():
        temporary_directory = directory.with_suffix(".partial")
        shutil.rmtree(temporary_directory, ignore_errors=True)  # Left by a job that was killed.
        populate(temporary_directory)
        temporary_directory.rename(directory)


def main() -> None:
    bundle = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--directory", type=Path, default=bundle, help="where to unpack (default: the bundle)"
    )
    options, overrides = parser.parse_known_args()
    manifest = read_manifest(bundle / MANIFEST_FILE)
    # The name depends on the content, so neither another bundle nor the user's files are overwritten.
    root = options.directory.absolute() / f"micl-{hash_file(bundle / MANIFEST_FILE)[:16]}"
    content, packages = root / "content", root / "packages"
    hashes = {bundle / name: digest for name, digest in manifest["parts"].items()}
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:  # The tasks of a SLURM job start concurrently.
        fcntl.flock(lock, fcntl.LOCK_EX)
        create_once(content, lambda directory: unpack_parts(hashes, directory))
        create_once(packages, lambda directory: install_wheels(content / WHEEL_DIRECTORY, directory))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")])),
        "HF_HUB_CACHE": str(content / HUB_DIRECTORY),
        "HF_HUB_OFFLINE": "1",
    }
    paths = [f"{key}={content / path}" for key, path in manifest["paths"]]
    # -P keeps a checkout in the working directory from shadowing the bundled micl.
    command = [sys.executable, "-P", "-m", "micl", "train", *manifest["arguments"], *paths, *overrides]
    os.execve(sys.executable, command, environment)  # micl then receives the job's signals directly.


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"{error}. Fix that, or set --directory to another location.")
