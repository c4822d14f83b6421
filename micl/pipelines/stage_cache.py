"""The sequence of a run's stages, which implements `from=RUN` and `until=STAGE`."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from micl.config.components import to_config
from micl.config.migrations import to_canonical_config
from micl.distributed import collectives
from micl.engine.stage import RunContext, Stage
from micl.utils import progress
from micl.utils.files import atomic_write, write_text

STAGES_DIRECTORY = "stages"
KEY_FILE = "lineage.txt"


class StopAfterStage(Exception):
    """Raised when the stage that `until` names has finished."""


class StageCache:
    """Gives each stage a key: the hash of the data, the seed, and the configs of all stages up to it."""

    def __init__(
        self, context: RunContext, directory: Path, source_run: Path | None = None, until: str | None = None
    ) -> None:
        self.context = context
        self._root = Stage(context, directory / STAGES_DIRECTORY, "")
        self._source_run, self._until = source_run, until
        data = context.data
        self._key = _hash_json(
            context.seed, data.classes, data.tags.tolist(), context.get_image_hashes(data.photos)
        )
        if optimization := context.trainer_config.result_settings:
            self._key = _hash_json(self._key, optimization)

    @contextmanager
    def open_stage(self, name: str, *configs: Any) -> Iterator[Stage]:
        """Yields the stage `name`, whose result depends on `configs` and on the stages opened before it.

        If the source run has a stage with the same key, its files are copied first.
        """
        stage = self._root.create_child(name)
        self._key = _hash_json(self._key, name, to_canonical_config(to_config(configs)))
        collectives.run_on_rank_zero(lambda: self._copy_from_source_run(stage))
        yield stage
        collectives.run_on_rank_zero(lambda: write_text(stage.directory / KEY_FILE, self._key))
        if name == self._until:
            raise StopAfterStage

    def _copy_from_source_run(self, stage: Stage) -> None:
        if self._source_run is None or (stage.directory / KEY_FILE).exists():
            return
        source = self._source_run / STAGES_DIRECTORY / stage.name
        if (source / KEY_FILE).is_file() and (source / KEY_FILE).read_text() == self._key:
            progress.log_info(f"{stage.name}: copied from {self._source_run}")
            # result.safetensors marks a stage as finished, so it is copied after the weights.
            for path in sorted(source.rglob("[!.]*.safetensors"), key=lambda path: path.stem == "result"):
                with atomic_write(stage.directory / path.relative_to(source)) as temporary_path:
                    shutil.copyfile(path, temporary_path)


def _hash_json(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
