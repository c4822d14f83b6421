import torch
from torchvision.models.detection._utils import BoxCoder

from micl.ops.box_coder import decode_boxes, encode_boxes


def test_box_coder_matches_torchvision():
    torch.manual_seed(0)
    corners = 40 * torch.rand(2, 50, 2)
    rois, targets = torch.cat([corners, corners + 20 + 40 * torch.rand(2, 50, 2)], 2)
    offsets, reference = 12 * torch.randn(50, 4), BoxCoder((10, 10, 5, 5))
    torch.testing.assert_close(encode_boxes(rois, targets), reference.encode_single(targets, rois))
    torch.testing.assert_close(
        decode_boxes(rois, offsets), reference.decode_single(offsets, rois), atol=1e-3, rtol=1e-5
    )
