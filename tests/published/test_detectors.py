"""torchvision's detectors batch their pictures by copying into views, and cache as they run."""

import pickle

import pytest
import torch
from torch import nn

import densenas

detection = pytest.importorskip("torchvision.models.detection")


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 48, 3, 2), nn.ReLU(), nn.Conv2d(48, 48, 3, 2), nn.ReLU())
    layers.append(nn.Conv2d(48, 8, 1)).out_channels = 8
    return layers


def anchors():
    return detection.rpn.AnchorGenerator(((8,),), ((1.0,),))


def mask_rcnn(threshold):
    return detection.MaskRCNN(
        backbone(),
        min_size=32,
        max_size=32,
        rpn_anchor_generator=anchors(),
        rpn_post_nms_top_n_test=4,
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 49, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 2),
        box_score_thresh=threshold,
        mask_head=detection.mask_rcnn.MaskRCNNHeads(8, [8], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, 2),
    )


def fcos(threshold):
    head = detection.fcos.FCOSHead(8, 1, 2, num_convs=0)
    return detection.FCOS(
        backbone(), 2, 32, 32, anchor_generator=anchors(), head=head, score_thresh=threshold
    )


@pytest.mark.parametrize("make", [mask_rcnn, fcos])
def test_a_detector_that_has_never_run_shrinks_and_pickles(make):
    model, data = make(0.01).eval(), [(list(pair),) for pair in torch.rand(8, 2, 3, 32, 32)]
    found = densenas.shrink(model, data, budget="75%")
    assert found.cost.params <= 0.75 * found.dense_cost.params
    ours, theirs = (m(*data[0])[0] for m in (pickle.loads(pickle.dumps(found.model)), model))
    torch.testing.assert_close(ours["scores"][0], theirs["scores"][0], atol=0.05, rtol=0)
