"""`micl proposals` and `micl.propose`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from micl.data.cache import ArrayCache
from micl.data.images import to_pil_image
from micl.data.listing import find_images
from micl.data.proposals import get_proposals, is_proposals_file
from micl.errors import InputError
from micl.proposals.formats import write_proposals
from micl.proposals.imported import ProposalFile
from micl.proposals.proposer import Proposer
from micl.proposals.search import SelectiveSearch
from micl.runs.output_guard import OutputFormat, check_output_files
from micl.structures import Photo
from micl.utils import parallel, progress

BYTES_PER_IMAGE = 2000 * 16
PROPOSALS_FORMAT = OutputFormat("proposals from `micl proposals`", ".npz", is_proposals_file)


@dataclass(frozen=True)
class Settings:
    images: Path
    out: Path
    proposer: Proposer
    store: ArrayCache = field(default_factory=ArrayCache)


def propose(image: Any, mode: Any = "fast") -> np.ndarray:
    """Returns the (N, 4) float32 xyxy proposals of a path, PIL image, array or tensor, best first."""
    return SelectiveSearch(mode)(np.asarray(to_pil_image(image)))


def run(settings: Settings) -> Path:
    """Writes the proposals of all readable images, then raises `InputError` if any image failed."""
    out, proposer = settings.out, settings.proposer
    images, errors = find_images(settings.images)
    image_count = len(images) + len(errors)
    proposal_files = proposer.list_files() if isinstance(proposer, ProposalFile) else []
    check_output_files([out], [PROPOSALS_FORMAT], [*proposal_files, *(image.path for image in images)])
    if not isinstance(proposer, ProposalFile):
        settings.store.reserve(len(images) * BYTES_PER_IMAGE)

    def try_get_proposals(image: Photo) -> np.ndarray | InputError:
        try:
            return get_proposals(image, proposer, settings.store).numpy()
        except InputError as error:
            return error

    def generate_entries() -> Iterator[tuple[str, np.ndarray]]:
        results = progress.track(parallel.thread_map(try_get_proposals, images), "Proposals", len(images))
        for image, result in zip(images, results, strict=True):
            if isinstance(result, InputError):
                errors.append(str(result))
            else:
                yield image.name, result
        if len(errors) == image_count:  # Raised while writing, so that an existing output is kept.
            raise InputError("\n  ".join(dict.fromkeys(errors)))

    write_proposals(out, generate_entries())
    summary = f"Wrote the proposals of {image_count - len(errors)} of {image_count} images to {out}."
    if errors:
        raise InputError("\n  ".join([f"{summary} These failed:", *errors]))
    progress.log_info(summary)
    return out
