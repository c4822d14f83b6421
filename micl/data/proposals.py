"""Computes and caches the proposals of a dataset's images."""

from pathlib import Path, PurePosixPath
from zipfile import ZipFile

import numpy as np
import torch
from numpy.lib import format as npy_format
from torch import Tensor

from micl.config.components import to_config
from micl.data.cache import ArrayCache, hash_file
from micl.data.images import open_image
from micl.data.listing import SUFFIXES
from micl.proposals.imported import ProposalFile
from micl.proposals.proposer import Proposer
from micl.structures import Photo


def get_proposals(image: Photo, proposer: Proposer, cache: ArrayCache) -> Tensor:
    """Returns (N, 4) float32 xyxy boxes in image pixels, best first. Threads and ranks may share `cache`."""
    if isinstance(proposer, ProposalFile):
        return torch.tensor(proposer.load_boxes(image))
    namespace = cache.get_namespace("proposals", [to_config(proposer), getattr(proposer, "revision", None)])
    key = hash_file(image.path)
    if (boxes := namespace.get(key)) is None:
        boxes = proposer(np.asarray(open_image(image.path)))
        namespace.put(key, boxes)
    return torch.tensor(boxes)


def is_proposals_file(path: Path) -> bool:
    """Returns whether `path` is an output of `micl proposals`: float32 (N, 4) arrays named after images."""
    try:
        with ZipFile(path) as archive:
            return bool(names := archive.namelist()) and all(_is_box_array(archive, name) for name in names)
    except Exception:  # zipfile, zlib and NumPy report a foreign file with unrelated classes.
        return False


def _is_box_array(archive: ZipFile, name: str) -> bool:
    with archive.open(name) as member:
        npy_format.read_magic(member)
        shape, _, dtype = npy_format.read_array_header_1_0(member)
    suffix = PurePosixPath(name.removesuffix(".npy")).suffix.lower()
    return suffix in SUFFIXES and shape[1:] == (4,) and dtype == np.float32
