"""LightGBM at depth 1, with full Newton steps and no regularization, for the lowest training loss."""

from collections.abc import Callable
from typing import Any

import lightgbm


def prepare(thread_count: int) -> Callable[[dict[str, Any]], Any]:
    def fit(case: dict[str, Any]) -> Any:
        parameters = {"objective": "binary", "num_leaves": 2, "learning_rate": 1, "min_data_in_leaf": 1}
        parameters |= {"num_threads": thread_count, "verbose": -1, "seed": 0} | case["lightgbm"]
        data = lightgbm.Dataset(case["values"], case["labels"])
        model = lightgbm.train(parameters, data, case["baseline_stumps"])
        return [tree["tree_structure"] for tree in model.dump_model()["tree_info"]]

    return fit
