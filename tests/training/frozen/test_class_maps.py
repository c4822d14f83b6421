import torch

from micl.saliency.random_walk import RandomWalk
from micl.training.frozen.class_maps import gather_class_maps, propagate_class_maps

CLASSES = [torch.tensor([0, 2]), torch.tensor([1]), torch.tensor([], dtype=torch.int64)]


def test_each_image_gets_the_maps_of_its_classes_and_then_padding():
    maps = torch.arange(9.0).view(3, 1, 3)
    assert gather_class_maps(maps, CLASSES, -1).tolist() == [[[0, 2]], [[4, -1]], [[-1, -1]]]


def test_propagation_spreads_over_similar_patches_normalizes_and_drops_the_padding():
    features = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]]).expand(3, 4, 2)
    maps = torch.tensor([[6.0, 0], [0, 0], [0, 0], [0, 2]]).expand(3, 4, 2)
    propagated = propagate_class_maps(RandomWalk(1, 0.01), maps, features, CLASSES, 2)
    assert [entry.shape for entry in propagated] == [(2, 2, 2), (1, 2, 2), (0, 2, 2)]
    torch.testing.assert_close(propagated[0], torch.tensor([[[1.0, 1], [0, 0]], [[0, 0], [1, 1]]]))
