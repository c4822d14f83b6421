"""Exports a detector as one ONNX file, traced from the code that `predict` runs.

The graph scans over an image's tiles, so that its memory does not grow with their number, and then merges
their boxes.
"""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from micl.errors import InputError
from micl.inference.model_directory import Model
from micl.models.frozen_detector import FrozenDetector
from micl.ops.tiles import MAX_TILES, MAX_UNTILED_RATIO, STRIDE
from micl.utils.files import write_bytes

if TYPE_CHECKING:
    from onnx import ModelProto

OUTPUT_NAMES = ("boxes", "scores", "labels")
TILE_OUTPUT_NAMES = ("tile_boxes", "tile_scores", "tile_labels")


class _TileDetector(nn.Module):
    def __init__(self, network: FrozenDetector) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Maps one tile (S, S, 3) uint8 to its padded boxes (D, 4), scores (D,) and labels (D,)."""
        return tuple(output[0] for output in self.network(pixels.permute(2, 0, 1)[None]))


class _TileMerger(nn.Module):
    def __init__(self, merge_tiles: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> None:
        super().__init__()
        self.merge_tiles = merge_tiles

    def forward(self, boxes: Tensor, scores: Tensor, labels: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        return self.merge_tiles(boxes, scores, labels, size)


def write_onnx(path: Path, model: Model) -> None:
    network = model.network
    if not isinstance(network, FrozenDetector):
        raise InputError(
            f"format=onnx cannot export {type(model.architecture).__name__}: it supports only the dense "
            "detector, which has no steps outside PyTorch. Train with recipe=fast or recipe=best."
        )
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError("format=onnx needs more packages: pip install onnx onnxscript") from error

    tile_detector = _TileDetector(network).eval().requires_grad_(False)
    pixels = torch.zeros(network.size, network.size, 3, dtype=torch.uint8)
    # torch.export would treat a tile count of 1 as a constant.
    tile_outputs = [torch.stack([output] * 3) for output in tile_detector(pixels)]
    tile_axis = {0: torch.export.Dim.DYNAMIC}
    proto = _trace_module(
        _TileMerger(network.merge_tiles).eval(),
        (*tile_outputs, torch.ones(2, dtype=torch.int64)),
        [*TILE_OUTPUT_NAMES, "size"],
        [tile_axis, tile_axis, tile_axis, None],
    )
    _prepend_scan(proto, _trace_module(tile_detector, (pixels,), ["pixels"]), network.size)
    onnx.helper.set_model_props(
        proto,
        {
            "classes": json.dumps(model.classes),
            "thresholds": json.dumps(model.thresholds),
            "pixels": (
                f"The tiles of the upright RGB image, side by side, each resized to {network.size} x "
                f"{network.size} with Pillow's BICUBIC and reducing_gap=2. The long side has n strides, "
                "and each two adjacent strides are a tile. n is 2 up to an aspect ratio of "
                f"{MAX_UNTILED_RATIO}, and otherwise min(round(ratio / {STRIDE}), {MAX_TILES + 1})."
            ),
            "size": "The image's width and height. Boxes are xyxy in those pixels.",
        },
    )
    write_bytes(path, proto.SerializeToString())


def _trace_module(
    module: nn.Module, example: tuple[Tensor, ...], input_names: Sequence[str], dynamic_shapes: Any = None
) -> "ModelProto":
    from onnxscript import opset18 as op
    from onnxscript import optimizer

    def log_sigmoid(x: Any) -> Any:
        """ONNX Runtime's Sigmoid has an absolute error of 1e-7, too much for box voting's weights."""
        return op.Neg(op.Softplus(op.Neg(x)))

    # torchvision's shape function for `nms` calls a deprecated method of torch.
    warnings.filterwarnings("ignore", "`create_unbacked_symint` is deprecated", FutureWarning)
    program = torch.onnx.export(
        module,
        example,
        input_names=input_names,
        output_names=OUTPUT_NAMES,
        dynamic_shapes=dynamic_shapes,
        dynamo=True,
        optimize=False,
        custom_translation_table={
            torch.ops.aten.log_sigmoid.default: log_sigmoid,
            torch.ops.aten.sigmoid.default: lambda x: op.Exp(log_sigmoid(x)),
        },
        verbose=False,
    )
    assert program is not None
    # The full optimizer is not run, because it fuses a clamp and a minimum into an invalid graph.
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of the exporting machine.
    return program.model_proto


def _prepend_scan(merger: "ModelProto", tile_detector: "ModelProto", side: int) -> None:
    """Feeds `merger` from a scan of `tile_detector` over a new input, `pixels` (side, T * side, 3)."""
    from onnx import TensorProto, compose, helper, numpy_helper

    graph, body = merger.graph, compose.add_prefix_graph(tile_detector.graph, "tile/", inplace=True)
    del graph.input[: len(TILE_OUTPUT_NAMES)]
    graph.input.insert(0, helper.make_tensor_value_info("pixels", TensorProto.UINT8, [side, "width", 3]))
    graph.initializer.append(numpy_helper.from_array(np.array([side, -1, side, 3], np.int64), "tiles_shape"))
    graph.node.insert(0, helper.make_node("Reshape", ["pixels", "tiles_shape"], ["tiles"]))
    graph.node.insert(
        1,
        helper.make_node(
            "Scan", ["tiles"], TILE_OUTPUT_NAMES, body=body, num_scan_inputs=1, scan_input_axes=[1]
        ),
    )
