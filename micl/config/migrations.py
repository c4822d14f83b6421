"""Maps the configs in stored models and runs to the present class paths and field names.

Migration works on names alone, and imports nothing that a config refers to.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

RECORD_KEYS = ("format", "training_data", "scoring_data", "ranks", "versions")
"""The keys of a run's `config.yaml` that record facts about the run, and are not settings."""


@dataclass(frozen=True)
class Migration:
    """How one config class of format 1 has changed."""

    target: str | None = None
    """The present class path, if it differs."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The present name of each renamed field."""
    added: Mapping[str, Any] = field(default_factory=dict)
    """For each new field, the value that gives the behavior of format 1."""


_REFINER_FIELDS = {"outliner": "mask_refiner", "zoom": "crf_scale"}
_TRAINER_DEFAULTS = {
    "gradient_clip_val": None,
    "gradient_clip_algorithm": "norm",
    "accumulate_grad_batches": 1,
    "max_steps": -1,
    "fast_dev_run": False,
}

FORMAT_1 = {
    "micl.backbones.vgg.Layout": Migration("micl.backbones.vgg.VGGConfig", added={"aspect_ratio_step": 1}),
    "micl.boosting.composition.Composition": Migration(
        "micl.boosting.bag_sampler.BagSampler", {"photos": "max_images"}
    ),
    "micl.boosting.descent.Descent": Migration("micl.boosting.gradient_boosting.GradientBoosting"),
    "micl.data.own_photos.Folders": Migration("micl.data.tag_sources.ClassDirectories"),
    "micl.data.own_photos.TagTable": Migration("micl.data.tag_sources.TagTable"),
    "micl.hardware.Hardware": Migration("micl.utils.devices.TrainerConfig", added=_TRAINER_DEFAULTS),
    "micl.losses.crf.DenseCRF": Migration("micl.ops.crf.DenseCRF"),
    "micl.losses.fast_rcnn.RoISampler": Migration(renamed={"foreground_share": "foreground_fraction"}),
    "micl.models.postprocess.Suppression": Migration("micl.ops.nms.ClusterNMS"),
    "micl.models.sliding_window.Scan": Migration("micl.models.sliding_window.SlidingWindowConfig"),
    "micl.models.sliding_window.SlidingWindow": Migration(
        "micl.models.sliding_window.SlidingWindowArchitecture"
    ),
    "micl.models.vgg.detection.Suppression": Migration("micl.models.vgg.detection.ClassWiseNMS"),
    "micl.models.voter.Fusion": Migration("micl.models.dense_head.BoxVoting", {"trust": "precision_power"}),
    "micl.models.voter.VoterLayout": Migration("micl.models.dense_head.DenseHeadConfig"),
    "micl.pipelines.boosting.Background": Migration(
        "micl.pipelines.boosting.NegativeSampler", {"photos": "max_images", "draw": "sample_size"}
    ),
    "micl.pipelines.boosting.Method": Migration("micl.pipelines.boosting.BoostingMethod"),
    "micl.saliency.instances.Grouping": Migration("micl.saliency.instances.VoteClustering"),
    "micl.saliency.outline.Outliner": Migration("micl.saliency.refinement.MaskRefiner"),
    "micl.saliency.seeds.SeedRule": Migration(renamed={"background_share": "min_background_fraction"}),
    "micl.saliency.walk.RandomWalk": Migration("micl.saliency.random_walk.RandomWalk"),
    "micl.store.Store": Migration("micl.data.cache.ArrayCache"),
    "micl.training.frozen.collages.Collages": Migration(
        "micl.training.frozen.copy_paste.CopyPaste", {"smallest": "min_size", "largest": "max_size"}
    ),
    "micl.training.frozen.detector.DenseDetector": Migration(renamed={"outside": "outside_weight"}),
    "micl.training.frozen.initializer.FrozenInitializer": Migration(
        renamed=_REFINER_FIELDS | {"prominence_power": "attention_power"}
    ),
    "micl.training.frozen.segmenter.FrozenSegmenter": Migration(
        renamed=_REFINER_FIELDS | {"saliency_share": "saliency_weight"}
    ),
    "micl.training.frozen.splitter.Splitter": Migration(
        "micl.training.frozen.splitter.InstanceSplitter", {"vote_share": "vote_weight"}
    ),
    "micl.training.frozen.voting.VoterTraining": Migration(
        "micl.training.frozen.dense_training.DenseHeadTraining",
        {"reach_weight": "distance_weight"},
        {"head": None},
    ),
    "micl.training.schedule.Schedule": Migration(
        "micl.engine.schedule.Schedule", {"rate": "lr", "warm_up": "warmup"}, {"scheduler": None}
    ),
    "micl.training.vgg.learner.Training": Migration(
        "micl.training.vgg.module.NetworkTraining",
        {"head_rate": "head_lr_multiplier"},
        {"batch_by_size": False, "scales": [1], "later_round_fraction": 1},
    ),
    "micl.training.vgg.initializer.MSCInitializer": Migration(
        added={
            "class_softmax": False,
            "copy_classifier_head": True,
            "pretrained_gap_fc": False,
            "grad_network": "gap",
        }
    ),
}
"""By class path in format 1. A class that is not listed is unchanged."""

FORMAT_1_CHANGED_DEFAULTS = (
    *(f"initializer.{name}" for name in ("classifier", "gap", "grad_depth", "grad_network")),
    *(f"initializer.{name}" for name in ("class_softmax", "copy_classifier_head", "pretrained_gap_fc")),
    *(f"initializer.msc.{name}" for name in ("layout", "schedule", "head_lr_multiplier")),
    *("initializer.msc.batch_by_size", "initializer.msc.scales"),
    *("segmenter.deeplab", "detector.rcnn", "data.negatives"),
)
"""The keys under which `conf/` has other values than it had in format 1."""

_FORMAT_1_TARGETS = {migration.target or target: target for target, migration in FORMAT_1.items()}

_CURRICULUM_PIPELINE = {
    "_target_": "micl.pipelines.curriculum.CurriculumPipeline",
    **{
        key: f"${{{key}}}"
        for key in ("initializer", "segmenter", "detector", "curriculum", "backbone", "loss")
    },
}


def migrate_config(config: Any, stored_format: int) -> Any:
    """Returns `config`, a nested structure that was stored in `stored_format`, in the present format."""
    return _map_components(config, _upgrade_component) if stored_format == 1 else config


def migrate_run_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content of a run's `config.yaml` in the present format. `format` keeps its stored value."""
    config = dict(migrate_config(stored, stored.get("format", 1)))
    config.setdefault("trainer", {"accelerator": "cpu"} | _TRAINER_DEFAULTS)  # `boost` had no such key.
    if "curriculum" in config and "pipeline" not in config:
        config["pipeline"] = _CURRICULUM_PIPELINE.copy()
    return config


def list_stored_defaults(
    stored: Mapping[str, Any], config: Mapping[str, Any], overridden_keys: Collection[str]
) -> dict[str, Any]:
    """Returns the overrides with which a command resumes a run that started under earlier defaults.

    Args:
        stored: The content of the run's `config.yaml`.
        config: The config that the command composes now.
        overridden_keys: The keys that the command sets. They are never replaced.
    """
    if stored.get("format") != 1:
        return {}
    current = flatten_config(config)
    return {
        key: value
        for key, value in flatten_config(migrate_run_config(stored)).items()
        if _is_under(key, FORMAT_1_CHANGED_DEFAULTS)
        and not _is_under(key, overridden_keys)
        and not key.endswith("._target_")
        and current.get(key, value) != value
    }


def flatten_config(node: Any, key: str = "") -> dict[str, Any]:
    """Returns the leaves of a nested config, by dotted key. A list is a leaf."""
    if not isinstance(node, Mapping):
        return {key.removeprefix("."): node}
    return {
        leaf: value for name in node for leaf, value in flatten_config(node[name], f"{key}.{name}").items()
    }


def _is_under(key: str, prefixes: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def to_canonical_config(config: Any) -> Any:
    """Returns `config` in format 1, without the new fields that have their format 1 value.

    Stage keys hash this form, so `from=RUN` reuses stages across releases.
    """
    return _map_components(config, _downgrade_component)


def _upgrade_component(component: dict[str, Any]) -> dict[str, Any]:
    if (migration := FORMAT_1.get(component["_target_"])) is None:
        return component
    fields = {migration.renamed.get(name, name): value for name, value in component.items()}
    return {**migration.added, **fields, "_target_": migration.target or component["_target_"]}


def _downgrade_component(component: dict[str, Any]) -> dict[str, Any]:
    if (target := _FORMAT_1_TARGETS.get(component["_target_"])) is None:
        return component
    migration = FORMAT_1[target]
    old_names = {new: old for old, new in migration.renamed.items()}
    return {
        old_names.get(name, name): value
        for name, value in component.items()
        if (name, value) not in migration.added.items()
    } | {"_target_": target}


def _map_components(node: Any, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Applies `convert` to every mapping within `node` that has a `_target_`, innermost first."""
    if isinstance(node, list):
        return [_map_components(item, convert) for item in node]
    if not isinstance(node, Mapping):
        return node
    children = {name: _map_components(value, convert) for name, value in node.items()}
    return convert(children) if isinstance(children.get("_target_"), str) else children
