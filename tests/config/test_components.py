import functools
import json
import pickle
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import pytest
import torch
from pydantic import PositiveInt

from micl.config import components
from micl.config.components import Partial
from micl.errors import InputError


class Role(Protocol):
    name: str

    def fit(self, stage, previous=None) -> None: ...


class Loss(ABC):
    @abstractmethod
    def compute(self, logits): ...


@dataclass(frozen=True)
class Leaf:
    size: PositiveInt
    file: Path | None = None
    name = "leaf"

    def fit(self, stage, previous=None): ...


@dataclass(frozen=True)
class Tree:
    role: Role
    leaves: tuple[Role, ...] = ()
    fractions: tuple[float, ...] = ()
    loss: Loss | None = None


class ScaledLoss(torch.nn.Module):
    def __init__(self, scale: float, offset: int = 1):
        super().__init__()
        self.register_buffer("weight", torch.tensor(scale))

    def compute(self, logits): ...


class EmptyModule(torch.nn.Module): ...


class PlainRole:
    def __init__(self, name):
        if not name:
            raise ValueError("name is empty")
        self.name = name

    def fit(self, *arguments): ...


class RoleWithoutPrevious(PlainRole):
    def fit(self, stage): ...


class RoleWithExtraArgument(PlainRole):
    def fit(self, stage, previous, extra): ...


@dataclass(frozen=True)
class Training:
    optimizer: Literal["adamw", "sgd"] | Partial = "adamw"
    scheduler: Partial | None = None
    callbacks: dict[str, Partial | PlainRole] = field(default_factory=dict)


def make_config(target, **keywords):
    return {"_target_": f"{target.__module__}.{target.__qualname__}", **keywords}


def round_trip(component):
    return components.instantiate(json.loads(json.dumps(components.to_config(component))), "root")


def test_a_dataclass_is_rebuilt_from_its_json():
    tree = Tree(Leaf(1, Path("a b")), (Leaf(2), Leaf(3)), (0.5, 1.0))
    assert round_trip(tree) == tree
    assert hash(round_trip(tree)) == hash(tree)


def test_a_module_keeps_its_validated_keywords_through_pickle_and_json():
    values = {"role": make_config(PlainRole, name="a"), "loss": make_config(ScaledLoss, scale="2")}
    tree = pickle.loads(pickle.dumps(components.instantiate_class(Tree, values)))
    assert components.to_config(tree.loss) == make_config(ScaledLoss, scale=2.0, offset=1)
    assert (round_trip(tree).loss.weight.item(), round_trip(tree).role.name) == (2.0, "a")


def test_an_instance_is_kept_and_recorded_from_its_attributes():
    tree = components.instantiate_class(Tree, {"role": (role := PlainRole("a"))})
    assert tree.role is role
    assert components.to_config(role) == make_config(PlainRole, name="a")


@pytest.mark.parametrize(
    ("target", "values", "message"),
    [
        (Leaf, {}, "'root.size' is not set"),
        (Leaf, {"size": None}, "'root.size' is not set"),
        (Leaf, {"size": 0}, "root.size=0: .*greater than 0"),
        (Leaf, {"size": 1.5}, "root.size=1.5"),
        (Leaf, {"size": 1, "fiel": "a"}, "Did you mean 'root.file'"),
        (Leaf, {"size": make_config(Leaf, size=1)}, "takes a value, not a component"),
        (ScaledLoss, {"scale": "large"}, "root.scale=large"),
        (EmptyModule, {"scale": 1}, "Unknown key 'root.scale'"),
        (PlainRole, {"name": ""}, "PlainRole cannot be constructed: name is empty"),
        (Tree, {"role": "leaf"}, "'root.role' must be a component"),
        (Tree, {"role": {"_target_": 3}}, "cannot import"),
        (
            Tree,
            {"role": make_config(EmptyModule)},
            r"'name' is missing; the method fit\(stage, previous\) is",
        ),
        (Tree, {"role": make_config(RoleWithoutPrevious, name="a")}, r"called as fit\(stage, previous\)"),
        (Tree, {"role": RoleWithExtraArgument("a")}, r"called as fit\(stage, previous\)"),
        (Tree, {"role": Leaf(1), "leaves": [Leaf(1), EmptyModule()]}, "root.leaves.1: .* does not implement"),
        (Tree, {"role": Leaf(1), "loss": Leaf(1)}, r"compute\(logits\) is missing"),
        (Tree, {"role": Leaf(1), "loss": ScaledLoss(2)}, "does not store its constructor argument 'scale'"),
        (Training, {"optimizer": "adam"}, "'adamw' or 'sgd', or set root.optimizer._target_"),
        (Training, {"optimizer": make_config(torch.optim.Adam, beta=1)}, "mean 'root.optimizer.betas'"),
    ],
)
def test_an_invalid_value_is_reported_with_its_full_key(target, values, message):
    with pytest.raises(InputError, match=message):
        components.instantiate_class(target, values, "root")


def test_a_target_that_is_a_function_is_not_called(tmp_path):
    with pytest.raises(InputError, match="must be a class"):
        components.instantiate({"_target_": "os.mkdir", "path": str(tmp_path / "created")}, "root")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "value",
    [
        {"_target_": "torch.optim.SGD", "momentum": 0.5, "lr": 9},
        {"_target_": "torch.optim.SGD", "_partial_": True, "momentum": 0.5, "lr": 9},
        functools.partial(torch.optim.SGD, momentum=0.5, lr=9),
    ],
)
def test_a_partial_is_stored_and_takes_run_time_arguments(value):
    training = components.instantiate_class(Training, {"optimizer": value})
    assert round_trip(training) == pickle.loads(pickle.dumps(training)) == training
    assert len({training.optimizer, round_trip(training).optimizer, Partial(torch.optim.SGD)}) == 2
    assert training.optimizer.target is torch.optim.SGD
    defaults = training.optimizer([torch.zeros(1)], lr=0.1).defaults
    assert (defaults["lr"], defaults["momentum"]) == (0.1, 0.5)


def test_a_nested_class_is_partial_only_if_it_lacks_an_argument():
    step = make_config(torch.optim.lr_scheduler.StepLR, step_size=1)
    config = make_config(torch.optim.lr_scheduler.SequentialLR, schedulers=[step, make_config(Leaf, size=1)])
    keywords = components.instantiate_class(Training, {"scheduler": config}).scheduler.build_keywords()
    assert keywords["schedulers"] == [Partial(torch.optim.lr_scheduler.StepLR, {"step_size": 1}), Leaf(1)]


def test_a_mapping_holds_partials_and_instances_of_the_other_union_member():
    callbacks = {"configured": make_config(PlainRole, name="a"), "live": (live := PlainRole("b"))}
    converted = components.instantiate_class(Training, {"callbacks": callbacks}).callbacks
    assert (converted["configured"]().name, converted["live"]) == ("a", live)
