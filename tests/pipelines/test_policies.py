import numpy as np
import pytest

from micl.pipelines.policies import Agreement, Pairing, RandomSubset
from tests.pipelines.intervals import get_intervals, make_detections


@pytest.mark.parametrize("lead", ["detector", "segmenter"])
def test_default_pairing_averages_top_boxes_with_an_iou_of_at_least_half(lead):
    detector = make_detections((0, 10, 0.9, 0), (0, 20, 0.8, 0), (0, 10, 1, 1), (0, 10, 1, 2))
    segmenter = make_detections((0, 20, 1, 0), (0, 21, 1, 1), (0, 10, 1, 3))
    (selected,) = Agreement(0.5).select([Pairing(lead=lead)(detector, segmenter)], None)
    assert (get_intervals(selected), selected.labels.tolist()) == ([[0, 15]], [0])


def test_a_selected_pair_yields_all_candidates_of_the_lead_source():
    detector = make_detections((0, 10, 1, 0), (50, 60, 0.5, 0), (70, 80, 0.1, 0))
    segmenter = make_detections((2, 12, 1, 0), (30, 40, 1, 0))
    candidates = [Pairing(0.4, 0.4, 0.25, lead)(detector, segmenter) for lead in ("segmenter", "detector")]
    assert list(map(get_intervals, Agreement().select(candidates, None))) == [
        [[1.5, 11.5], [30, 40]],
        [[0.5, 10.5], [50, 60]],
    ]


def test_the_random_policy_selects_as_many_pairs_as_agreement_but_different_ones():
    candidates = [
        Pairing()(make_detections((0, 10, 1, 0)), make_detections((0, 10 + index, 1, 0)))
        for index in range(40)
    ]
    agreed, sampled = (
        list(map(len, policy.select(candidates, np.random.default_rng(0))))
        for policy in (Agreement(), RandomSubset())
    )
    assert sum(agreed) == sum(sampled) == 11 and agreed != sampled
