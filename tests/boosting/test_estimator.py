import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from micl.boosting.estimator import LOSSES, BagBoostClassifier
from micl.errors import InputError


def make_bags(count, seed, mislabel_every=None):
    """Odd bags are labeled positive. Their first instance is positive, unless the bag is mislabeled."""
    rng = np.random.default_rng(seed)
    bags = [rng.normal(size=(rng.integers(2, 9), 12)) for _ in range(count)]
    labels = np.arange(count) % 2
    has_positive = (labels > 0) & (np.arange(count) % mislabel_every != 1 if mislabel_every else True)
    for index in np.flatnonzero(has_positive):
        bags[index][0, :4] += 2.5
    return bags, labels, has_positive


@pytest.mark.parametrize("method", LOSSES)
def test_each_method_ranks_the_positive_instance_first_in_unseen_bags(method):
    model = BagBoostClassifier(method, stumps=40, members=3, member_stumps=30, random_state=0)
    model.fit(*make_bags(200, 0)[:2])
    bags, labels, _ = make_bags(100, 1)
    assert np.mean([scores.argmax() == 0 for scores in model.instance_scores(bags[1::2])]) > 0.9
    assert roc_auc_score(labels, model.predict_proba(bags)[:, 1]) > 0.8


def test_mislabeled_positive_bags_get_low_confidence():
    bags, labels, has_positive = make_bags(300, 0, mislabel_every=6)
    model = BagBoostClassifier(stumps=1, member_stumps=25, random_state=0).fit(bags, labels)
    is_confident = model.confidences_ >= 0.5
    assert (
        is_confident[has_positive].mean() > 0.85 and is_confident[(labels > 0) & ~has_positive].mean() < 0.2
    )
    assert (model.confidences_[labels == 0] == 1).all()


def test_estimator_supports_cross_validation_pickling_and_string_labels():
    bags, labels, _ = make_bags(120, 0)
    names = np.array(["no", "yes"])[labels]
    model = BagBoostClassifier("milboost", stumps=20, random_state=0)
    assert cross_val_score(model, bags, names, cv=3).min() > 0.8
    restored = pickle.loads(pickle.dumps(model.fit(bags, names)))
    np.testing.assert_array_equal(
        restored.decision_function(bags), model.fit(bags, names).decision_function(bags)
    )


def test_2d_array_is_treated_as_singleton_bags():
    values = np.arange(40.0)[:, None]
    model = BagBoostClassifier("logitboost", stumps=3).fit(values, values[:, 0] > 24)
    assert model.predict(np.array([[-5], [24], [25], [99]])).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("parameters", "bags", "labels", "message"),
    [
        ({"method": "milbost"}, [[[0]], [[1]]], [0, 1], "Did you mean 'milboost'"),
        ({"stumps": 0}, [[[0]], [[1]]], [0, 1], "stumps=0"),
        ({}, [[[0]], [[1]]], [1, 1], "exactly two classes"),
        ({}, [[[0]], []], [0, 1], "Bag 1"),
        ({}, [[[0]], [[np.nan]]], [0, 1], "NaN"),
    ],
)
def test_invalid_input_is_rejected_and_leaves_the_model_unfitted(parameters, bags, labels, message):
    model = BagBoostClassifier(**parameters)
    with pytest.raises((InputError, ValueError), match=message):
        model.fit(bags, labels)
    with pytest.raises(NotFittedError):
        model.predict([[[0]]])
