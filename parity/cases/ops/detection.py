"""The kernels of object detectors. A box is left, top, right, bottom."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import KILLS_THE_CPU, between, call, constant, drawn, given, op, plain, special, tensor
from parity.cases.ops._images import cells, fits, require_pixels, sampled, slide
from parity.cases.ops.convolution import biased, mixed


def _boxes(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """In eighths, which every dtype holds, so that comparisons of overlaps are not left to rounding."""
    corner = random.integers(0, 24, (*shape[:-1], 2))
    return np.concatenate([corner, corner + random.integers(8, 32, corner.shape)], -1) / 8


def boxes(*shape: int) -> Any:
    return tensor(*shape, 4, domain=drawn(_boxes), grad=False)


def ranks(*shape: int) -> Any:
    """Scores with no ties, in any dtype."""
    return tensor(*shape, domain=drawn(lambda random, shape: random.permutation(np.prod(shape)).reshape(shape) / 256))


def centre_and_size(box: Any, offset: int = 0) -> tuple[Any, Any]:
    size = box[..., 2:] - box[..., :2] + offset
    return box[..., :2] + size / 2, size


def corners(centre: Any, size: Any, offset: int = 0) -> Any:
    return np.concatenate([centre - size / 2, centre + size / 2 - offset], -1)


def decoded(prior: Any, deltas: Any, offset: int = 0, most: float = np.inf) -> Any:
    centre, size = centre_and_size(prior, offset)
    return corners(centre + deltas[..., :2] * size, np.exp(np.minimum(deltas[..., 2:], most)) * size, offset)


def box_coder(
    prior: Any, variance: Any, target: Any, code_type: str, box_normalized: bool = True, axis: int = 0
) -> Any:
    offset = int(not box_normalized)
    variance = constant(np.array(variance, float)) if isinstance(variance, list | tuple) else variance
    if code_type == "decode_center_size":
        prior, variance = (np.expand_dims(boxes, axis) if boxes.ndim == 2 else boxes for boxes in (prior, variance))
        return decoded(prior, target * variance, offset)
    centre, size = centre_and_size(prior, offset)
    middle, extent = centre_and_size(target[:, None])
    return np.concatenate([(middle - centre) / size, np.log((extent + offset) / size)], -1) / variance


def coded(
    targets: int = 3, priors: int = 5, *, code_type: str = "encode_center_size", axis: int = 0, _list: bool = False
) -> Any:
    variance = [0.125, 0.125, 0.25, 0.5] if _list else tensor(priors, 4, domain=between(0.1, 0.5))
    deltas = tensor(*(priors, targets) if axis else (targets, priors), 4, domain=between(-2, 2))
    return call(boxes(priors), variance, deltas if code_type[0] == "d" else boxes(targets), code_type=code_type)


def prior_box(
    features: Any,
    image: Any,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    flip: bool = False,
    clip: bool = False,
    steps: Any = None,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> Any:
    require_pixels(features)
    ratios = [side_ratio for ratio in aspect_ratios for side_ratio in [ratio, 1 / ratio][: 1 + flip]]
    sizes = []
    for least, most in zip(min_sizes, max_sizes, strict=True):
        oblongs, large = [[least * r**0.5, least / r**0.5] for r in ratios], [[(least * most) ** 0.5] * 2]
        sizes += [[least, least], *(large + oblongs if min_max_aspect_ratios_order else oblongs + large)]
    whole = np.array(image.shape[:1:-1])
    step = constant(np.array(steps)) if steps else constant(whole) / np.array(features.shape[:1:-1])
    centre = (cells(features.shape[2:])[:, :, None] + offset) * step
    priors = corners(centre, constant(np.array(sizes))) / np.tile(whole, 2)
    variance = np.broadcast_to(np.stack([constant(variance) for variance in (0.1, 0.1, 0.2, 0.2)]), priors.shape)
    return np.clip(priors, 0, 1) if clip else priors, variance


def yolo_box(
    x: Any,
    image: Any,
    anchors: Any,
    classes: int,
    conf_thresh: float,
    stride: int,
    clip_bbox: bool = True,
    scale_x_y: float = 1,
) -> Any:
    require_pixels(x)
    (n, _, h, w), anchors = x.shape, np.reshape(anchors, (-1, 1, 1, 2))
    x = np.moveaxis(x.reshape(n, len(anchors), 5 + classes, h, w), 2, -1)
    scale = constant(image[:, None, None, None, ::-1]) / np.array([w, h])
    centre = (cells((h, w)) + special.expit(x[..., :2]) * scale_x_y - 0.5 * (scale_x_y - 1)) * scale
    bounds = corners(centre, np.exp(x[..., 2:4]) * anchors * scale / stride)
    if clip_bbox:
        last = image[:, None, None, None, ::-1] - 1
        bounds = np.concatenate([np.maximum(bounds[..., :2], 0), np.minimum(bounds[..., 2:], last)], -1)
    confidence = special.expit(x[..., 4:5])
    results = bounds, confidence * special.expit(x[..., 5:])
    return [np.where(confidence < conf_thresh, 0, y).reshape(n, len(anchors) * h * w, y.shape[-1]) for y in results]


def predicted(n: int = 2, classes: int = 3, h: int = 3, w: int = 4) -> Any:
    images = given(np.resize([[48, 64], [40, 56]], (n, 2)), "int32")
    x = tensor(n, 2 * (5 + classes), h, w, domain=between(-3, 3))
    return (x, images, [10, 13, 16, 30], classes, 0.3, 16) if classes else None


def survivors(box: np.ndarray, threshold: float) -> np.ndarray:
    """Each box in turn, unless it overlaps one that was kept."""
    area = (box[:, 2:] - box[:, :2]).prod(1)
    sides = np.minimum(box[:, None, 2:], box[:, 2:]) - np.maximum(box[:, None, :2], box[:, :2])
    common = np.maximum(sides, 0).prod(2)
    rivals, kept = common / (area[:, None] + area - common) > threshold, np.zeros(len(box), bool)
    for i in range(len(box)):
        kept[i] = not (rivals[i] & kept).any()
    return np.flatnonzero(kept)


def nms(box: Any, iou_threshold: float, scores: Any = None) -> np.ndarray:
    order = np.arange(len(box)) if scores is None else np.argsort(-plain(scores))
    return order[survivors(plain(box)[order], iou_threshold)]


def generate_proposals(
    scores: Any, deltas: Any, image: Any, anchors: Any, variances: Any, return_rois_num: bool,
    pre_nms_top_n: int = 6000, post_nms_top_n: int = 1000, nms_thresh: float = 0.5, min_size: float = 0.1,
) -> Any:  # fmt: skip
    if not scores.size:
        raise ValueError("there is nothing to propose")
    proposals, chances = [], []
    for score, delta, size in zip(np.moveaxis(scores, 1, -1), np.moveaxis(deltas, 1, -1), image, strict=True):
        best = np.argsort(-plain(score).ravel())[:pre_nms_top_n]
        box = decoded(anchors, delta.reshape(anchors.shape) * variances).reshape(-1, 4)[best]
        box = np.clip(box, 0, np.tile(size[::-1], 2))
        large = np.flatnonzero((centre_and_size(plain(box))[1] >= max(min_size, 1)).all(1))
        kept = large[survivors(plain(box)[large], nms_thresh)][:post_nms_top_n]
        proposals.append(box[kept])
        chances.append(score.reshape(-1, 1)[best][kept])
    return (
        np.concatenate(proposals),
        np.concatenate(chances),
        np.array([len(proposal) for proposal in proposals], "int32"),
    )


def proposed(n: int = 2, anchors: int = 3, h: int = 2, w: int = 4) -> Any:
    if n * anchors * h * w > 256:
        return None
    deltas, variances = (
        tensor(*shape, domain=between(0.1, 0.6)) for shape in ((n, 4 * anchors, h, w), (h, w, anchors, 4))
    )
    images = given(np.resize([[6, 7], [7, 6]], (n, 2)))
    return call(ranks(n, anchors, h, w), deltas, images, boxes(h, w, anchors), variances, return_rois_num=True)


def roi_align(
    x: Any,
    box: Any,
    counts: np.ndarray,
    output_size: Any,
    spatial_scale: float = 1,
    sampling_ratio: int = -1,
    aligned: bool = True,
) -> Any:
    """The mean of a few samples in each bin. A sample more than a pixel outside the image is zero."""
    require_pixels(x)
    box, pooled = plain(box) * spatial_scale - 0.5 * aligned, []
    for index, (left, top, right, bottom) in zip(np.repeat(np.arange(len(x)), counts), box, strict=True):
        axes, within, shape = [], [], []
        for start, end, bins, size in zip((top, left), (bottom, right), output_size, x.shape[2:], strict=True):
            span = end - start if aligned else max(end - start, 1)
            points = sampling_ratio if sampling_ratio > 0 else int(np.ceil(span / bins))
            position = start + constant(np.arange(bins * points) + 0.5) * span / (bins * points)
            axes.append(np.clip(position, 0, size - 1))
            within.append(np.where((position < -1) | (position > size), constant(0), 1))
            shape += [bins, points]
        samples = sampled(x[index : index + 1], [grid.reshape(1, -1) for grid in np.meshgrid(*axes, indexing="ij")])
        pooled.append((samples * np.outer(*within).ravel()).reshape(x.shape[1], *shape).mean((2, 4)))
    return np.stack(pooled)


def regions(n: int = 2, c: int = 2, h: int = 6, w: int = 7) -> Any:
    counts = np.resize([2, 1], n)
    x = tensor(n, c, h, w, domain=drawn(lambda random, shape: random.normal(size=shape)))
    return call(x, boxes(int(counts.sum())), given(counts, "int32"), output_size=(2, 3)) if n < 34 else None


def deform_conv2d(
    x: Any, offset: Any, weight: Any, bias: Any = None, mask: Any = None,
    stride: int = 1, padding: int = 0, dilation: int = 1, deformable_groups: int = 1, groups: int = 1,
) -> Any:  # fmt: skip
    require_pixels(x)
    require_pixels(weight[None])
    (n, c, *extent), kernel, windows = x.shape, weight.shape[2:], offset.shape[2:]
    rows, columns = slide(extent, kernel, stride, padding, dilation)
    regular = rows.T[:, None, :, None], columns.T[None, :, None, :]
    images, points = n * deformable_groups, (int(np.prod(kernel)), *windows)
    offset = offset.reshape(images, *kernel, 2, *windows)
    positions = [(offset[:, :, :, axis] + regular[axis]).reshape(images, int(np.prod(points))) for axis in (0, 1)]
    patches = sampled(x.reshape(images, c // deformable_groups, *extent), positions)
    patches = patches if mask is None else patches * mask.reshape(images, 1, patches.shape[-1])
    return biased(mixed(np.moveaxis(patches.reshape(n, c, *points), 2, -1), weight, groups), bias)


def deformed(
    n: int = 2, c: int = 1, h: int = 4, w: int = 4, *, stride: int = 1, padding: int = 0, dilation: int = 1,
    deformable_groups: int = 1, groups: int = 1, _mask: bool = True, _bias: bool = False, _reach: float = 2,
) -> Any:  # fmt: skip
    geometry = (h, w), (2, 3), stride, padding, dilation
    if not fits(*geometry):
        return None
    per_tap = (6 * deformable_groups, *map(len, slide(*geometry)))
    within_reach = drawn(lambda random, shape: random.uniform(-_reach, _reach, shape))
    offset = tensor(n, 2 * per_tap[0], *per_tap[1:], domain=within_reach)
    mask, bias = tensor(n, *per_tap, domain=between(0, 1)) if _mask else None, tensor(4) if _bias else None
    return call(tensor(n, 2 * c, h, w), offset, tensor(4, 2 * c // groups, 2, 3), bias=bias, mask=mask)


def detector(name: str, *args: Any, **kwargs: Any) -> None:
    op(f"vision.ops.{name}", *args, name=name, **{"grad": False, "largest": 1025, **kwargs})


DECODE = {"code_type": "decode_center_size"}
_CODINGS: list[dict[str, Any]] = [{"_list": True}, {"box_normalized": False}]
detector(
    "box_coder",
    box_coder,
    coded,
    attrs=[*_CODINGS, *({**DECODE, **coding} for coding in [{}, {"axis": 1}, *_CODINGS])],
    as_declared=["axis"],
)
detector(
    "prior_box",
    prior_box,
    lambda h=3, w=4: (tensor(1, 2, h, w), tensor(1, 3, 9, 12), [2.0, 4.0], [5.0, 8.0], [2.0, 3.0]),
    attrs={
        "flip": [True],
        "clip": [True],
        "steps": [[2.0, 2.5]],
        "offset": [0.25],
        "min_max_aspect_ratios_order": [True],
    },
)
detector("yolo_box", yolo_box, predicted, attrs={"clip_bbox": [False], "scale_x_y": [1.25]})
detector(
    "nms",
    nms,
    lambda n=19, *, _scores=False: (
        None if _scores and n > 256 else call(boxes(n), iou_threshold=0.30001, scores=ranks(n) if _scores else None)
    ),
    attrs={"iou_threshold": [0.60001], "_scores": [True]},
)
detector(
    "generate_proposals",
    generate_proposals,
    proposed,
    attrs={"pre_nms_top_n": [9], "post_nms_top_n": [3], "nms_thresh": [0.25], "min_size": [2.0]},
    dtypes=["float32"],
)
detector(
    "roi_align",
    roi_align,
    regions,
    attrs={"spatial_scale": [0.5, 1.5], "sampling_ratio": [2], "aligned": [False]},
    grad=True,
)
detector(
    "deform_conv2d",
    deform_conv2d,
    deformed,
    only_at_full={"crossed/frozen:3": KILLS_THE_CPU},
    attrs=[
        *({name: 2} for name in ("stride", "deformable_groups", "groups")),
        {"padding": 1, "dilation": 2},
        {"_mask": False},
        {"_bias": True},
        {"_reach": 1e-7, "padding": 1},  # as when training begins: each tap is within a rounding of a pixel's kink
    ],
    kernel="deformable_conv",
    grad=True,
    without={"*inf*reach=1e-07*": "rounding decides whether an infinite neighbour has a weight of zero"},
)
