from tests.gpu.test_kernels import gpu_boxes
from tests.support import assert_same_boxes, manifest_of, random_maps
from yoloship.runtime.decode import decode
from yoloship.runtime.detections import Settings
from yoloship.runtime.nms import nms


def test_the_kernels_keep_every_box_of_an_nms_free_model(rig):
    manifest = manifest_of(32, 32, layout="decoded", nms_free=True)
    (table,) = maps = random_maps(manifest)
    candidates = decode([table[0]], manifest, Settings())

    (found,) = gpu_boxes(rig.cuda, manifest, maps, Settings())

    assert len(found.score) == len(candidates.score) > len(nms(candidates, Settings()).score)
    assert_same_boxes(found, nms(candidates, Settings(iou=1)))
